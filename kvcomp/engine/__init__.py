"""The engine: it compresses contexts and answers requests, keeping the device full."""
