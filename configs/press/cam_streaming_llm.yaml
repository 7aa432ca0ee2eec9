_target_: presses.CAMPress
base_press: {_target_: presses.StreamingLLMPress}
compression_interval: 512
hidden_states_buffer_size: 256
target_size: 2048
merge_budget: 32
seed: ${seed}
