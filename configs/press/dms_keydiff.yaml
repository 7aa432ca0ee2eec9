_target_: presses.DMSPress
press: {_target_: presses.KeyDiffPress}
threshold: -0.8  # on minus a cosine
sliding_window_size: 128
decoding: false
