"""Shares one call of a kernel among the threads of a locale."""
