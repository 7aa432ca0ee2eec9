# @package _global_
# KVzip in 4 bits, in one job with presses that are not rounded.
bits: 4
press:
  _target_: presses.KVzipPress
  budget: ${budget}
