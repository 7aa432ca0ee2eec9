_target_: presses.FastKVzipPress
compression_ratio: ${ratio}
budget: ${budget}
layerwise: false
n_sink: 4
window_size: 4096
window_ratio: 0.02
weights: null  # a file from `kvcomp-calibrate fast_kvzip`; null loads the published ones
