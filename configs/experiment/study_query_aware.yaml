# @package _global_
# The questions of `study` again, compressed with their contexts, as Finch needs.
defaults:
  - study
  - _self_

query_aware: true

hydra:
  sweeper:
    params:
      press: finch,snapkv
