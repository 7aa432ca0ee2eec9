defaults:
  - snapkv@press
  - _self_

_target_: presses.ChunkKVPress
chunk_length: 20
