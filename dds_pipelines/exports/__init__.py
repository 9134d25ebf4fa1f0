"""Time series from databases and files to ZIP files or a staging database, window by window."""
