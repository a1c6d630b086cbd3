"""NumPy's functions that select and rearrange elements. All are composed of the functions one folder up."""
