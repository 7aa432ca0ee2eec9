_target_: presses.LagKVPress
compression_ratio: ${ratio}
budget: ${budget}
n_sink: 4
lag_size: 128
cross_scoring: false
