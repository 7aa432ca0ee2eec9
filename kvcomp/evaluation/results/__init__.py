"""Storing, loading and summarising results. Nothing here imports torch."""
