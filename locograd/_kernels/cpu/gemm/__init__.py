"""Matrix products without BLAS: `strided` for thin ones and convolutions, and `small` for use inside a kernel."""
