_target_: mine.SelfSizedPress
byte_fraction: ${byte_fraction}
spends: 0.8
