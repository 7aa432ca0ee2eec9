_target_: presses.ThinKPress
key_channel_compression_ratio: ${ratio}
window_size: 32
