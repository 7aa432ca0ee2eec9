"""The contract between the engine and a press. Read `base.py` first, and then `scorer.py`."""
