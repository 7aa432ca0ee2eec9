"""From a user's text, images and embeddings to a compressed context, and on to answers."""
