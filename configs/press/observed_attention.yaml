_target_: presses.ObservedAttentionPress
compression_ratio: ${ratio}
budget: ${budget}
