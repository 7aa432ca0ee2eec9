"""`make gpu-check`: the GPU tests and the race, and one table of how they went."""
