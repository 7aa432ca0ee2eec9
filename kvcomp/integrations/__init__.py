"""Thin adapters between the engine and the interfaces of transformers."""
