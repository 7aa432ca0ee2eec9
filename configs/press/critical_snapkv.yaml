defaults:
  - snapkv@press
  - _self_

_target_: presses.CriticalKVPress
epsilon: 1.0e-4
first_stage_ratio: 0.5
