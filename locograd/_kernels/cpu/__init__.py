"""The CPU's kernels: generated ones in `fused`, and hand-written ones, which `dispatch` lists.

Both are written with the vectors of `simd` and compiled by `compiler`. Matrix products are in `gemm`.
"""
