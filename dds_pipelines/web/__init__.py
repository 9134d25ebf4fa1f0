"""Login, permissions, pages, the HTTP API and status endpoints."""
