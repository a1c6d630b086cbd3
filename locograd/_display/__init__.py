"""Tools for looking at a program: `visualize` draws its graph, and `profile` times its ops.

Reprs and notebook HTML are not here: each class draws itself, with the markup helpers of `_base`.
"""
