"""The op records, one file a family, each with the functions that record them on nodes."""

from locograd._ops.math import function_table as function_table  # importing it fills the table
