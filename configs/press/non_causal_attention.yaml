_target_: presses.NonCausalAttnPress
compression_ratio: ${ratio}
budget: ${budget}
chunk_size: 256
