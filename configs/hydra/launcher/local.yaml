# One worker process for each shard, on this machine. Each takes a GPU of its own.
defaults:
  - joblib

n_jobs: ${shards}
batch_size: "1"
