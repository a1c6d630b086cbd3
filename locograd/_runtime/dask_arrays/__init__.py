"""Dask arrays as the inputs (`reader`) and the outputs (`export`) of locograd's graphs."""
