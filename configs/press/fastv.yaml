_target_: presses.FastVPress
compression_ratio: ${ratio}
budget: ${budget}
prune_layer: 2
