# The generated suite at a size for a CPU.
defaults:
  - synthetic
  - _self_
lengths: [1024]
max_new_tokens: 40  # a cap on each task's budget; it holds the longest answer
