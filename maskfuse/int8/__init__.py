"""Weights in int8: how they are stored, and where the arithmetic follows."""
