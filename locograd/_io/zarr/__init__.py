"""`from_zarr` and `to_zarr`. Start with `reading` and `writing`.

They add two guarantees to zarr's: a computation never mixes two versions of an array or takes a lost chunk for the
fill value, and a write replaces an array atomically (`commit`).
"""
