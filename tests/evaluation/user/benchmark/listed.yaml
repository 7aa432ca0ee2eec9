_target_: mine.Listed
path: ???
