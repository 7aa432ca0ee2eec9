"""Where keys and values are stored: immutable segments, and the rows of a batch that read them.

Shapes, here and in the other packages: B rows, H KV heads, G query heads per KV head, T tokens,
Q queries, D head size, N entries of all heads together.
"""
