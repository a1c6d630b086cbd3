"""What every layer uses and that knows nothing of graphs: errors, dtypes, chunk arithmetic, settings, progress."""
