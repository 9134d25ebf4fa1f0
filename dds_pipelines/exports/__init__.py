"""Time series to ZIP files or a database, one window at a time."""
