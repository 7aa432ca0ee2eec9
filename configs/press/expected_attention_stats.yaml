_target_: presses.ExpectedAttentionStatsPress
compression_ratio: ${ratio}
budget: ${budget}
n_future_positions: 512
n_sink: 4
use_covariance: true
use_vnorm: true
epsilon: 0.0
weights: null  # a file from `kvcomp-calibrate expected_attention_stats`; null loads the published ones
