_target_: presses.TopPPress
p: 0.9
sinks: 0
window: 0
dense_layers: 0
dense_question: false
on_host: false
