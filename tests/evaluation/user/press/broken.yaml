_target_: mine.BrokenPress
compression_ratio: ${ratio}
