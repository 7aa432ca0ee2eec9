_target_: presses.CapPress
compression_ratio: ${ratio}
budget: ${budget}
tau: 5.0
n_future_positions: 512
n_sink: 4
epsilon: 1.0e-6
