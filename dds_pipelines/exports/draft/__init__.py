"""Drafts the config of an export from a file of meter data."""
