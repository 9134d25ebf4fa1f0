"""Charts and other parts that pages show."""
