"""Writes a window's values as a file."""
