_target_: presses.DuoAttentionPress
head_compression_ratio: ${ratio}  # the share of heads that stream
on_the_fly_scoring: false
sink_size: null  # those of the weights, or else 128 and 256
recent_size: null
sliding: false
weights: null  # a file from `kvcomp-calibrate duo_attention`; null loads the published ones
