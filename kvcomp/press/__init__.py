"""The contract between the engine and a press."""
