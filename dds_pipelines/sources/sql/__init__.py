"""Reads SQL databases through SQLAlchemy."""
