# @package _global_
# The study of docs/study.md for a GPU: Qwen3-8B on RULER and LongBench. This project has not run it.
defaults:
  - override /model: qwen3_8b

out: results/equal_bytes_qwen3
fidelity: true
bits: 4  # for all but condense, which codes its own entries
limit: 520  # for each benchmark; that is 40 questions for each of RULER's 13 tasks

hydra:
  sweeper:
    params:
      benchmark: ruler,longbench
      byte_fraction: 1/4,1/8,1/16,1/32,1/64
      press: >-
        condense, kvzip, kvzip_plus, kvgrad, kvcompose, echo, attention_matching,
        ada_expected_attention, ada_keydiff, dropkv
