_target_: presses.ComposedPress
presses:
  - _target_: presses.CondensePress
    byte_fraction: 0.125  # what is held, besides the index. The sweep's size is of what is read.
  - _target_: presses.QuestPress
    compression_ratio: ${ratio}
    budget: ${budget}
