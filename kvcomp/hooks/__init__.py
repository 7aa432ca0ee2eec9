"""The hooks that put a model, a cache and a press together for the length of a `with` block."""
