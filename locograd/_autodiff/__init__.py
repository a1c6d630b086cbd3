"""Reverse-mode differentiation from graph to graph, and the ops that hold a traced function (call, scan, map).

Start at `reverse.py`. `deferred.py` puts that work off until a plan is made; `tracing.py` serves the other ops.
"""
