"""The sweeper, where Hydra looks for plugins."""
