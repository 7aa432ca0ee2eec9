defaults:
  - keydiff@press
  - _self_

_target_: presses.ChunkPress
chunk_length: 1024
