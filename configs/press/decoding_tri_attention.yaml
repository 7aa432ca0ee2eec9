_target_: presses.DecodingPress
base_press:
  _target_: presses.TriAttentionPress
  window_size: 128
  n_sink: 4
  normalize_scores: true
  weights: null  # it needs a file from `kvcomp-calibrate tri_attention`
compression_interval: 128
target_size: 2048
