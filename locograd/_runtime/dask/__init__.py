"""All use of Dask's private API. `private_api` lists the names, and checks them at start-up."""
