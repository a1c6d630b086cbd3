"""The primitive ops: one file for each family, with the records and the functions that record them on nodes.

An op and its adjoint share a file. The folders build on each other in the order math, movement, indexing, reductions,
fourier, linalg, nn. Start with `math.elementwise` and `reductions.reduce`.
"""
