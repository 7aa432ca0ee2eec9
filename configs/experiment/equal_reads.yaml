# @package _global_
# Selection against eviction at equal bytes read: docs/study.md. It needs benchmark.path, a file of
# questions, and --config-dir experiments/equal_bytes for the presses that were scaled down.
defaults:
  - override /benchmark: file

out: results/equal_reads
fidelity: true

benchmark:
  metric: contains

hydra:
  sweeper:
    params:
      read_fraction: 1/4
      press: >-
        condense, kvzip, kvzip_4_bits, quest, quest_sparse_frontier, low_bit_keys, rocketkv,
        shadowkv_small, vattention_quest, top_k_oracle
