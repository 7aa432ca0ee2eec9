defaults:
  - keydiff@press
  - _self_

_target_: presses.BlockPress
block_size: 128
