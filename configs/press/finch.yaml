_target_: presses.FinchPress
compression_ratio: ${ratio}
budget: ${budget}
chunk_length: null
normalize_scores: true
rerotate_keys: true
