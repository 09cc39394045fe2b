"""Settings, and how a command line becomes them."""
