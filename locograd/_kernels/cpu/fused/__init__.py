"""Generates fused kernels: `launch` chooses the loops for given arrays, and `loops` emits and compiles them."""
