"""What xarray's chunk manager offers."""

from locograd import _functions

FUNCTIONS = {name: getattr(_functions, name) for name in _functions.__all__}
