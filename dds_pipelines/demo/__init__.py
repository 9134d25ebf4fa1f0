"""Generated data for the demo project."""
