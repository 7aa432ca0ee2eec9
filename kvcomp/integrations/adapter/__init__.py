"""`with press(model)` and `attach`: compression in users' own calls and in the stock `generate`.

A compressed cache is the user's own `Cache`, with a `RaggedLayer` in place of each attention
layer. The caller's input is unknown here, so every call is checked, and undone if it fails.
"""
