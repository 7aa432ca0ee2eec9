_target_: presses.KVzapPress
compression_ratio: ${ratio}
budget: ${budget}
model_type: mlp
weights: null  # a file from `kvcomp-calibrate kvzap`; null loads the published ones
