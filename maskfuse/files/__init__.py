"""Models and inputs on disk."""
