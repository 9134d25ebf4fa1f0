"""Reads series and their catalogues from files and databases."""
