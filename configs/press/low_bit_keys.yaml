_target_: presses.ComposedPress
presses:
  - _target_: presses.TurboQuantPress
    bits: 4
  - _target_: presses.LowBitKeysPress
    compression_ratio: ${ratio}
    budget: ${budget}
    window: 64
    dense_layers: 0
    dense_question: false
    on_host: true
