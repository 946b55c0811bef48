"""Training by gradient."""
