"""Reads rows of JSON."""
