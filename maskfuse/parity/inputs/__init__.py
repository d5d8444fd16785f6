"""The inputs that a check runs on: the user's own, or generated ones."""
