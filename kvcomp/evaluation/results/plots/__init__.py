"""Plots. Each public one takes matplotlib axes, or makes them with pyplot, and returns them."""
