_target_: presses.TurboQuantPress
bits: 4
