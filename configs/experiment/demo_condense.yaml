# @package _global_
# CondensePress beside KVzip at equal bytes, looking for a needle. Takes a few minutes on a laptop.
# The needle is so easy that KVzip in 4 bits finds it too, so compare the presses by the column KL.
defaults:
  - override /benchmark: needle

out: results/demo_condense
limit: 10
fidelity: true

benchmark:
  lengths: [512]

hydra:
  sweeper:
    params:
      press: condense,kvzip
      byte_fraction: 1/16,1/32
      bits: null,4
