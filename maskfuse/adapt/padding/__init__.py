"""Makes a whole model blind to its padding: each row gives what the source gives on that row's valid steps alone.

`add_mask.py` and `repair.py` say which steps are valid. `walk.py` then goes through the graph, and hands each node
that looks across those steps to the rule for its kind of operator. A node without a rule is an error.
"""
