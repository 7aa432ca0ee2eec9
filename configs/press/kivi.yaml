_target_: presses.KIVIPress
bits: 2
group_size: 32
residual_length: 128
