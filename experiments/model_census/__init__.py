"""Which of transformers' causal language models kvcomp computes exactly, and which it refuses."""
