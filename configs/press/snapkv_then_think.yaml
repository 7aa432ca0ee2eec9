_target_: presses.ComposedPress
presses:
  - _target_: presses.SnapKVPress
    compression_ratio: ${ratio}
    budget: ${budget}
  - _target_: presses.ThinKPress
    key_channel_compression_ratio: 0.5
