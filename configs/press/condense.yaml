_target_: presses.CondensePress
byte_fraction: ${byte_fraction}  # null is 1/32
key_bits: null  # null follows byte_fraction
value_bits: null
fit: true
questions: true
chunk_size: 2048
