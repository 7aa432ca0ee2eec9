_target_: presses.TOVAPress
compression_ratio: ${ratio}
budget: ${budget}
