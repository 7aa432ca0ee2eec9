_target_: mine.HalvingPress
