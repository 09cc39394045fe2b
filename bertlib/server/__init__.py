"""The HTTP server: its routes, its guards and its page."""
