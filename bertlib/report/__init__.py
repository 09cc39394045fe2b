"""Pages and plots of a model, its training and its errors."""
