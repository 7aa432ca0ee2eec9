_target_: presses.DecodingPress
base_press: {_target_: presses.KeyDiffPress}
compression_interval: 512
hidden_states_buffer_size: 256
target_size: 2048
