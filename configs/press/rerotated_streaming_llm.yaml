defaults:
  - streaming_llm@press
  - _self_

_target_: presses.KeyRerotationPress
