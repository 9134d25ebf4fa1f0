"""What the pages and the API share: the request context, routing and rendering."""
