# @package _global_
# The strongest presses at equal bytes: docs/study.md. It needs benchmark.path, a file of questions.
defaults:
  - override /benchmark: file

out: results/equal_bytes/main
fidelity: true
bits: 4  # for all but condense, which codes its own entries

benchmark:
  metric: contains

hydra:
  sweeper:
    params:
      byte_fraction: 1/4,1/8,1/16,1/32,1/64
      press: >-
        condense, kvzip, kvzip_plus, kvgrad, kvcompose, attention_matching,
        ada_expected_attention, ada_keydiff, dropkv
