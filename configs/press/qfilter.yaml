_target_: presses.QFilterPress
compression_ratio: ${ratio}
budget: ${budget}
weights: null  # a file from `kvcomp-calibrate qfilter`; null loads the published ones
