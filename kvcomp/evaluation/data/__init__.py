"""Reading data: from files, data sets and frames to rows, and from their cells to values."""
