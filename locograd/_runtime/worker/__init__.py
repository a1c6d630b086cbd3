"""What runs on a Dask worker. `service` takes the clients' calls, and `step_executor` runs their steps."""
