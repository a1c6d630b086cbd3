"""When a `Trainer` saves, and whether a checkpoint that it finds is of this run. Start at `manager`.

A run's `identity` is its options, a `fingerprint` of its data, and what `describe` makes of its functions.
"""
