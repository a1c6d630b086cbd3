"""Elementwise arithmetic. Start with `elementwise`, whose table has a row for each function."""
