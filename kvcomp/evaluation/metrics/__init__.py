"""The rules by which each published suite scores a prediction."""
