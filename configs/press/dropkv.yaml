_target_: presses.DropKVPress
compression_ratio: ${ratio}
budget: ${budget}
window_size: 32
kernel_size: 7
