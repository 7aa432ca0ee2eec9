defaults:
  - keydiff@press
  - _self_

_target_: presses.AdaKVPress
alpha_safeguard: 0.2
