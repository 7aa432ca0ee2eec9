defaults:
  - keydiff@press
  - _self_

_target_: presses.MergingPress
similarity_threshold: 0.0
merge_fraction: 1.0
