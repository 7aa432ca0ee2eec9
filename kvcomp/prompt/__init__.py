"""From text, images and embeddings to tokens, inside the model's chat template."""
