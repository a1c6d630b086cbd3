"""L-BFGS with its vectors on the locales. Start at `optimizer`, which uses `history` and `line_search`."""
