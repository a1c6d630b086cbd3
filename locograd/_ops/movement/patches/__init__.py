"""Patches of a grid. `layout` says where they lie, `ops` extracts and merges them, and `shuffles` does so at scale."""
