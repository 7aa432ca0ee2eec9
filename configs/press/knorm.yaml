_target_: presses.KnormPress
compression_ratio: ${ratio}
budget: ${budget}
