_target_: presses.DMSPress
press:
  _target_: presses.KVzapPress
  model_type: mlp
  weights: null  # a file from `kvcomp-calibrate kvzap`; null loads the published ones
threshold: -4.0  # on a logarithm; this value suits Qwen3-8B
sliding_window_size: 128
decoding: false
