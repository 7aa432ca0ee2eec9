_target_: presses.VAttentionPress
press:
  _target_: presses.TopKPress
  compression_ratio: ${ratio}
  budget: ${budget}
epsilon: 0.05
delta: 0.05
pilot_share: 0.05
sinks: 128
window: 128
