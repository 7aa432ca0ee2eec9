_target_: presses.RocketKVPress
compression_ratio: ${ratio}
budget: ${budget}  # half of the paper's, which counts the index too
answer_limit: 128
window_size: 32
kernel_size: 63
dense_layers: 0
dense_question: false
on_host: false
