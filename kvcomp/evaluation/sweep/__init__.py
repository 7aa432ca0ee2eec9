"""What happens inside one job of a sweep. Read `job.py` first. `launch` makes the jobs."""
