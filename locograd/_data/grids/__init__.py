"""Patches of grids: the public `patches`, and the `readers` by which a loader takes them straight from storage.

A reader computes regions of an `expression` of stored arrays, and keeps in `pieces` what other blocks need of them.
"""
