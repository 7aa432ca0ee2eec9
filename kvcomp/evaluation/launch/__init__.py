"""From a user's words to jobs, and running those jobs. `sweep` has what happens inside one."""
