"""Frees the batch and the steps that an export has built in. `walk.py` goes through the graph."""
