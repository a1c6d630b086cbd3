"""`from_parquet`. Start with `opening`; `columns` turns Arrow's values into numbers, and `reading` streams the rows."""

from locograd._io.parquet.opening import from_parquet

__all__ = ["from_parquet"]
