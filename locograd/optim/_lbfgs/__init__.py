"""L-BFGS with its vectors on the locales. Start at `optimizer`, whose `descent` uses `history` and `line_search`."""
