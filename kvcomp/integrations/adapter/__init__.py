"""`with press(model)` and `attach`: compression in users' own calls and in the stock `generate`.

The caller's input is unknown here, so every call is checked, and undone if it fails. The hooks, the
presses' runner and the kernels are the engine's.
"""
