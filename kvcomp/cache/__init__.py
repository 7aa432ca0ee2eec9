"""The ragged cache.

A compressed cache is the user's own `Cache` object with a `RaggedLayer` in place of each
attention layer. A layer has two parts: what a press kept, packed and never written again, and
a dense tail for the tokens fed since. One `Ledger` counts tokens for all layers.

Shapes: B rows, S distinct contexts among them, H KV heads, G query heads per KV head,
T tokens, Q queries, D head size.
"""
