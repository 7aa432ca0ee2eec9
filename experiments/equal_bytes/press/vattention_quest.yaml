# Over Quest, as the oracle reads every key. The defaults' sinks and window would not fit.
_target_: presses.VAttentionPress
press:
  _target_: presses.QuestPress
  budget: ${budget}
  by_group: true
  own_page: true
  dense_layers: 0
epsilon: 0.25
delta: 0.25
pilot_share: 0.01
sinks: 4
window: 8
