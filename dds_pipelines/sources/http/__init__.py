"""Requests pages from HTTP APIs."""
