"""Rows for complex values."""

import numpy as np

from tests.ops.row import Row, between, called, cplx, named, real

OPS = [
    Row("conjugate, real and imag", lambda m, z, x: m.conj(z) * m.real(z) + m.imag(z) * x, (cplx(4, 5), real(5))),
]
_ROWS = [
    *named("vdot vecdot", cplx(3, 4), cplx(3, 4)),
    *named("vecmat", cplx(3), cplx(3, 4)),
    *named("correlate", cplx(3), cplx(7)),
    *named("angle corrcoef", cplx(3, 5)),
    *named("iscomplex isreal", lambda random: np.array([1, 1j, 2 + 0j, np.nan])),
    called("real_if_close", 0.1, on=lambda random: real(5)(random) + 0.01j),
    Row("cov with weights", lambda m, z, w: m.cov(z, aweights=w), (cplx(3, 5), between(1, 2, 5))),
    Row("interp", lambda m, x, z: m.interp(x, np.arange(4), z, left=1j), (between(-1, 4, 6), cplx(4))),
]
COMPOSED = [Row(f"complex {row.name}", row.function, row.inputs) for row in _ROWS]
