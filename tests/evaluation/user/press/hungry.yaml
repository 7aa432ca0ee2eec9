_target_: mine.HungryPress
compression_ratio: ${ratio}
megabytes: 0
