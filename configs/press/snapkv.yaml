_target_: presses.SnapKVPress
compression_ratio: ${ratio}
budget: ${budget}
window_size: 64
kernel_size: 5
