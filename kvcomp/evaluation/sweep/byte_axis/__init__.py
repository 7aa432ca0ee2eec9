"""The axis `byte_fraction`: giving every press the same share of the uncompressed cache's bytes."""
