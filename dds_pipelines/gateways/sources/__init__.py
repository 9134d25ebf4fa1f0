"""Reads source systems: SQL databases, files and APIs."""
