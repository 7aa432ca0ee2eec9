"""A compressed context as HTML, for a notebook."""
