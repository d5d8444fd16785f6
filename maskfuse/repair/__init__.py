"""Changes what a layer makes of padding, on purpose. It becomes a plain Loop, which then fuses as any other."""
