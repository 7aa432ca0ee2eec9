"""Attention over segments and tails: one interface, a plain reference, and a file per kernel."""
