# @package _global_
# Four presses at three ratios, looking for a needle. Takes a few minutes on a laptop.
defaults:
  - override /benchmark: needle

out: results/demo
limit: 10

hydra:
  sweeper:
    params:
      press: keydiff,streaming_llm,knorm,snapkv
      ratio: 0.25,0.5,0.75
