_target_: presses.PyramidKVPress
compression_ratio: ${ratio}
budget: ${budget}
window_size: 64
kernel_size: 5
beta: 20
