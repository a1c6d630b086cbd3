"""The NumPy-style functions, such as `lg.sum`, a family to a file. Each checks its arguments and records `_ops`.

`reductions.py` shows the pattern. To add a function, write it under `@array_function` (`dispatch/registry.py`).
`methods/` makes the tensor's methods and operators, and NumPy's own functions, call these. `arranging/` and
`numerics/` are composed of them.
"""

# ruff: noqa: F403
from typing import TYPE_CHECKING

from locograd._functions.arranging.editing import *
from locograd._functions.arranging.index_arrays import *
from locograd._functions.arranging.making import *
from locograd._functions.arranging.queries import *
from locograd._functions.arranging.searching import *
from locograd._functions.arranging.sets import *
from locograd._functions.arranging.shapes import *
from locograd._functions.creation import *
from locograd._functions.dispatch.registry import PUBLIC_NAMES
from locograd._functions.einstein import *
from locograd._functions.gather import *
from locograd._functions.indexing import *
from locograd._functions.methods import array_methods, gradient_methods, standard_methods  # noqa: F401
from locograd._functions.nan_reductions import *
from locograd._functions.numerics.calculus import *
from locograd._functions.numerics.histograms import *
from locograd._functions.numerics.interpolation import *
from locograd._functions.numerics.polynomials import *
from locograd._functions.numerics.quantiles import *
from locograd._functions.numerics.scatter import *
from locograd._functions.numerics.segments import *
from locograd._functions.numerics.statistics import *
from locograd._functions.numerics.ufuncs import *
from locograd._functions.numerics.vector_products import *
from locograd._functions.numerics.windows import *
from locograd._functions.padding import *
from locograd._functions.products import *
from locograd._functions.reductions import *
from locograd._functions.repeating import *
from locograd._functions.shifting import *
from locograd._functions.sorting import *
from locograd._functions.standard import *

# isort: off
# These come last, since the others import ops of the same names, and an editor goes by the last import.
from locograd._functions.manipulation import *
from locograd._functions.matrices import *
from locograd._functions.elementwise import *

if not TYPE_CHECKING:  # mypy would take a computed list for an empty one
    __all__ = sorted(PUBLIC_NAMES)
