defaults:
  - expected_attention@press
  - _self_

_target_: presses.AdaKVPress
alpha_safeguard: 0.2
press: {epsilon: 0.01}
