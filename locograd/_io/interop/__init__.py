"""Lazy conversion between tensors and Dask arrays (`dask_arrays`) or xarray's objects (`xarray_objects`)."""
