defaults:
  - snapkv@press
  - _self_

_target_: presses.CriticalAdaKVPress
alpha_safeguard: 0.2
epsilon: 1.0e-4
first_stage_ratio: 0.5
