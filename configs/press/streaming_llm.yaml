_target_: presses.StreamingLLMPress
compression_ratio: ${ratio}
budget: ${budget}
n_sink: 4
