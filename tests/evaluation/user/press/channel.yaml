_target_: mine.ChannelPress
compression_ratio: ${ratio}
path: ???
