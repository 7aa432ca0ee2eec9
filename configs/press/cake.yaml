_target_: presses.CAKEPress
compression_ratio: ${ratio}
budget: ${budget}
window_size: 32
tau1: 1.0
tau2: 1.0
gamma: 200.0
cascading: false
