"""A stand-in for kvpress, on which presses that were written for it run unchanged.

It follows kvpress's behaviour as seen from outside, and shares no code with it.
"""
