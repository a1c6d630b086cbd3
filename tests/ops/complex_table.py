"""Rows for complex values."""

from tests.ops.row import Row, cplx, real

OPS = [
    Row("conjugate, real and imag", lambda m, z, x: m.conj(z) * m.real(z) + m.imag(z) * x, (cplx(4, 5), real(5))),
]
COMPOSED = []
