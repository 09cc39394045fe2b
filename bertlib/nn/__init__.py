"""The layout, the mode, small layers, and the contract of a head."""
