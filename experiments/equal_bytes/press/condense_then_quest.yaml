# Sparse Frontier's Quest, over a quarter of the bytes.
_target_: presses.ComposedPress
presses:
  - _target_: presses.CondensePress
    byte_fraction: 0.25
  - _target_: presses.QuestPress
    budget: ${budget}
    by_group: true
    own_page: true
    dense_layers: 0
