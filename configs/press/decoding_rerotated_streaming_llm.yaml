_target_: presses.DecodingPress
base_press:
  _target_: presses.KeyRerotationPress
  press: {_target_: presses.StreamingLLMPress, n_sink: 4}
compression_interval: 64
target_size: 2048
