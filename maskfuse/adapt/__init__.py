"""What changes a model on purpose."""
