_target_: presses.SimLayerKVPress
lazy_threshold: 0.9
n_last: 1
n_recent: 1024
n_initial: 4
