_target_: presses.AttentionMatchingPress
compression_ratio: ${ratio}
budget: ${budget}
chunk_size: 4096
