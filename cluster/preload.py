"""For ``dask worker --preload``: imports what training needs before the worker joins.

A host that lacks locograd then fails as it starts, and a worker that joins a run does not hold up its first step.
"""

import numba  # noqa: F401

import locograd  # noqa: F401
