_target_: presses.RKVPress
budget: 128
window_size: 8
kernel_size: 7
mix_lambda: 0.07
compression_interval: 128
