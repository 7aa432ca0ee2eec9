defaults:
  - snapkv@press
  - _self_

_target_: presses.EntropyGatedChunkKVPress
chunk_length: 10
low_entropy_chunk_length: 4
