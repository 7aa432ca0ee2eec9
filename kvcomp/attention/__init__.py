"""Attention over a ragged layer: one layout, three back ends."""
