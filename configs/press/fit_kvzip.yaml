defaults:
  - kvzip@press
  - _self_

_target_: presses.FitPress
key_bits: null  # null leaves the side as it is
value_bits: null
questions: true
chunk_size: 2048
