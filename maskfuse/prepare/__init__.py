"""Finds a model's layers, and makes the changes that bring more of them within reach."""
