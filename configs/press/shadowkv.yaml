_target_: presses.ShadowKVPress
compression_ratio: ${ratio}
budget: ${budget}  # exact chunks included: the paper's 256 chosen chunks are 2464
rank: 160
page_size: 8
outliers: 48
local_chunks: 4
dense_layers: 0
dense_question: false
on_host: true
