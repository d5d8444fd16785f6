"""Changes to a finished graph that compute the same: one file for each fault of a runtime."""
