# Each query head attends to an eighth of the entries, but reads every key to find them.
_target_: presses.TopKPress
compression_ratio: 0.875
