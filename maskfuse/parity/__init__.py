"""Running models on padded inputs and comparing them."""
