"""The array namespaces (`xp`) that ops compute with: NumPy's in `namespace`, and CuPy's in `cuda`."""
