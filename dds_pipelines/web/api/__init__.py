"""The HTTP API and the URLs for monitoring."""
