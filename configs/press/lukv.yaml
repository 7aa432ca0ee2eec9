_target_: presses.LUKVPress
press: {_target_: presses.ExpectedAttentionPress, epsilon: 0.02}
compression_ratio: ${ratio}
budget: ${budget}
sink: 4
window: 1
weights: null  # a file from `kvcomp-calibrate lukv`; null loads the published ones
