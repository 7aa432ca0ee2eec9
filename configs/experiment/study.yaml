# @package _global_
# Every training-free press with a ratio that compresses text unseen by the question, by ratio.
# It needs benchmark.path, a SQuAD file.
defaults:
  - override /benchmark: squad  # so that the command takes its options

out: results/study
limit: 13
fidelity: true

hydra:
  sweeper:
    params:
      benchmark: synthetic_small,squad
      ratio: 0.5,0.75,0.9
      press: >-
        random, knorm, streaming_llm, keydiff, snapkv, pyramidkv, tova, observed_attention,
        expected_attention, cap, lagkv, non_causal_attention, leverage, compactor, cur,
        critical_snapkv, ada_snapkv, ada_keydiff, ada_expected_attention, critical_ada_snapkv, cake,
        chunk_keydiff, chunkkv_snapkv, entropy_gated_chunkkv_snapkv, block_keydiff,
        snapkv_then_think, rerotated_streaming_llm, merging_keydiff, think,
        kvzip, kvzip_plus, kvgrad, kvcompose
