"""All knowledge of transformers' internals, and of how its versions differ."""
