"""Sorts the values that were read, keeps one per time, and counts what is missing."""
