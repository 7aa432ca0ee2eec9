# @package _global_
# The study's questions again, compressed with their contexts, as Finch needs: docs/study.md.
defaults:
  - study
  - _self_

query_aware: true

hydra:
  sweeper:
    params:
      press: finch,snapkv
