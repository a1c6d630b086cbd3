"""Runs plans: in this process, as a Dask task graph, or resident on the workers."""

from locograd._runtime.dask.private_api import check_modules

check_modules()
