"""The `readers` by which a loader takes patches and tiles of grids straight from storage.

A reader computes regions of an `expression` of stored arrays, and keeps in `pieces` what other blocks need of them.
"""
