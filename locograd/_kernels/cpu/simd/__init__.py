"""The one layer of vector code: `values` emits LLVM IR, `functions` is its math, `intrinsics` its way into numba."""
