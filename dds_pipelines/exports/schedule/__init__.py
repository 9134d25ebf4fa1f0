"""Which windows are due, and the runs that are claimed for them."""
