_target_: presses.RestoreKVPress
compression_ratio: ${ratio}
budget: ${budget}
layerwise: false
n_sink: 4
protect_prefix: true
chunk_size: 2048
kvzip_plus_normalization: true
weights: null  # a folder with the adapter and the embeddings; null loads the published ones
