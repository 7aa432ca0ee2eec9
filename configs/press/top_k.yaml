_target_: presses.TopKPress
compression_ratio: ${ratio}
budget: ${budget}
sinks: 0
window: 0
dense_layers: 0
dense_question: false
on_host: false
