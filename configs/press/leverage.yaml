_target_: presses.LeverageScorePress
compression_ratio: ${ratio}
budget: ${budget}
sketch_dimension: 48
seed: ${seed}
