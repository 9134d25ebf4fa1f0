"""Compares every value of source and staging, and closes the years that are equal."""
