"""The three ways to run a `Job`: `in_process`, as a Dask `task_graph`, or `resident` on the workers."""
