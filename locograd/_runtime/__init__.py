"""Runs plans: in this process, as a Dask task graph, or resident on the workers."""
