_target_: presses.KeyDiffPress
compression_ratio: ${ratio}
budget: ${budget}
