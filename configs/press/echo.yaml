_target_: presses.EchoPress
compression_ratio: ${ratio}
budget: ${budget}
layerwise: false
n_sink: 4
protect_prefix: true
chunk_size: 2048
