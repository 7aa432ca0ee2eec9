_target_: presses.ExpectedAttentionPress
compression_ratio: ${ratio}
budget: ${budget}
n_future_positions: 512
n_sink: 4
use_covariance: true
use_vnorm: true
epsilon: 0.0
