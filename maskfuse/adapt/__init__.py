"""Changes what a model computes, on purpose. The layers concerned become plain Loops, which then fuse as any other."""
