"""`vmap`, from graph to graph: the graph of one example becomes that of a batch, which is each value's first axis.

`graphs.py` walks the graph and handles traced functions; `rules.py` batches one op.
"""
