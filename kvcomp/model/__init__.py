"""All knowledge of transformers: its models, caches, masks and generation, in every version."""
