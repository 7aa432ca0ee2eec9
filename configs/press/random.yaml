_target_: presses.RandomPress
compression_ratio: ${ratio}
budget: ${budget}
seed: ${seed}
