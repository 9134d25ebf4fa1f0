"""Who someone is, what they may do, and what they did. Nothing here speaks HTTP to a browser."""
