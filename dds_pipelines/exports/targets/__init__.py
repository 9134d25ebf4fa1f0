"""Publishes a window to a folder or a database, and records its revisions."""
