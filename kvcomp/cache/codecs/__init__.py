"""Ways to store keys and values in fewer bits. A saved context depends on each one's layout."""
