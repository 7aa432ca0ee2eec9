_target_: presses.TriAttentionPress
compression_ratio: ${ratio}
budget: ${budget}
window_size: 128
n_sink: 4
normalize_scores: true
weights: null  # it needs a file from `kvcomp-calibrate tri_attention`
