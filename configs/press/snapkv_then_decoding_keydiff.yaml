defaults:
  - snapkv@prefilling_press
  - decoding_keydiff@decoding_press
  - _self_

_target_: presses.PrefillDecodingPress
