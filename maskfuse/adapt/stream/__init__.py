"""Makes a model that runs in chunks: its states become inputs and outputs, and its steps and batch dynamic."""
