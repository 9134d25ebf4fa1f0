"""Batch readers for databases, files and HTTP, shared by the flows."""
