"""`from_csv`. Start with `reading`; `header` finds the table in the file, and `table` checks and parses its rows.

DuckDB parses. Most of this code refuses files that could be read in two ways, and names the line of an error.
"""

from locograd._io.csv.reading import from_csv

__all__ = ["from_csv"]
