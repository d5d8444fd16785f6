"""Source-to-source passes that put a layer into a form which matching knows. Each computes what its source did.

They run only where a layer was kept, and their result is used only if more layers fuse.
"""
