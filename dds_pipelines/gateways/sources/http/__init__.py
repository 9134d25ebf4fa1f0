"""JSON APIs as sources."""
