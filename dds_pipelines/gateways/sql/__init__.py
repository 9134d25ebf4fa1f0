"""SQL databases as sources."""
