"""`DataLoader`: batches of rows, which the workers read from storage themselves. Start at `loader`.

`selection` says which rows make an epoch, `order` which of them make a batch, and `row_plan` records the inputs'
expressions for those rows alone. `assignment` says which locale reads what; there, `prefetch` caches it. `sources`
defines the terms. `grids` cuts rows out of stored grids.
"""

from locograd._data.patches import Patches
from locograd._data.selection import random_split
from locograd._data.sequences import Sequences

__all__ = ["Patches", "Sequences", "random_split"]
