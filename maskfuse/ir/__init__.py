"""The values that pass between matching, planning and lowering."""
