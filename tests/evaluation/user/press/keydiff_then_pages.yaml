_target_: presses.ComposedPress
presses:
  - _target_: presses.KeyDiffPress
    budget: ${budget}
  - _target_: tests.support.selecting.MeanPages
    budget: ${budget}
