"""Rows for `lg.linalg`. NumPy's factors are given the signs that locograd's documentation promises."""

import numpy as np
import scipy.linalg

import locograd as lg
from tests.ops.row import Row, cplx, real, whole


def adjoint(a):
    return a.mT.conj()


def hermitian(a):
    return a + adjoint(a)


def definite(a):
    return a @ adjoint(a) + np.eye(a.shape[-1])


def heavy(a):
    return a + 2 * a.shape[-1] ** 0.5 * np.eye(a.shape[-1])


def joined(m, parts):
    return m.concatenate([part.reshape(-1) for part in parts])


def phases(vectors):
    first = np.argmax(abs(vectors) >= 0.987 * abs(vectors).max(-2, keepdims=True), -2)
    return np.sign(np.take_along_axis(vectors, first[..., None, :], -2)).conj()


def numpy_qr(a, mode="reduced"):
    q, r = np.linalg.qr(a, mode)
    signs = np.ones((*a.shape[:-2], 1, q.shape[-1]))
    signs[..., 0, : min(a.shape[-2:])] = np.sign(np.linalg.diagonal(r).real)
    return q * signs, r * signs.mT


def numpy_svd(a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    turn = phases(u if a.shape[-2] < a.shape[-1] else adjoint(vh))
    return u * turn, s, vh * adjoint(turn)


def numpy_eig(function, a):
    values, vectors = function(a)
    return values, vectors * phases(vectors)


def factors(name, ours, theirs, make):
    return Row(name, lambda m, a: joined(lg, ours(a)), (make,), lambda a: joined(np, theirs(a)))


def qr(name, make, mode="reduced"):
    return factors(name, lambda a: lg.linalg.qr(a, mode), lambda a: numpy_qr(a, mode), make)


def svd(name, make):
    return factors(name, lambda a: lg.linalg.svd(a, full_matrices=False), numpy_svd, make)


def eigh(name, make, triangle):
    return factors(
        name,
        lambda a: lg.linalg.eigh(hermitian(a), triangle),
        lambda a: numpy_eig(np.linalg.eigh, hermitian(a)),
        make,
    )


def eig(name, make):
    return factors(name, lg.linalg.eig, lambda a: [x + 0j for x in numpy_eig(np.linalg.eig, a)], make)


def linalg(name, *inputs, given=lambda a: a, **options):
    """The row of ``linalg.name(given(first), *others, **options)``. Only the name's last word is the function's."""
    function = name.split()[-1]
    title = " ".join(["linalg", name, *(f"{key}={value}" for key, value in options.items())])
    return Row(title, lambda m, a, *rest: getattr(m.linalg, function)(given(a), *rest, **options), inputs)


def null_projector(m, a):
    extra = m.linalg.svd(a).Vh[a.shape[0] :]
    return adjoint(extra) @ extra


OPS = [
    factors(
        "det and cofactors",
        lg.value_and_grad(lambda a: lg.linalg.det(a).sum()),
        lambda a: (np.linalg.det(a).sum(), np.linalg.det(a)[:, None, None] * np.linalg.inv(a).mT),
        real(2, 3, 3),
    ),
    qr("complete qr", real(4, 2), "complete"),
    eigh("complex eigh", cplx(3, 3), "U"),
]
COMPOSED = [
    qr("tall qr", real(2, 19, 2)),
    qr("complex qr", cplx(14, 3), "complete"),
    qr("wide qr", cplx(2, 5)),
    Row("qr triangle", lambda m, a: lg.linalg.qr(a, "r"), (cplx(13, 2),), lambda a: numpy_qr(a)[1]),
    svd("tall svd", real(2, 19, 2)),
    svd("square svd", cplx(3, 3)),
    svd("wide svd", cplx(3, 14)),
    Row("full svd", null_projector, (cplx(2, 5),)),
    eigh("eigh", real(2, 4, 4), "L"),
    eig("eig", real(2, 4, 4)),
    eig("complex eig", cplx(3, 3)),
    linalg("svdvals", cplx(2, 3, 4)),
    linalg("eigvalsh", cplx(3, 3), given=hermitian),
    linalg("eigvals", cplx(3, 3)),
    linalg("complex det", cplx(3, 3)),
    linalg("pinv", cplx(2, 9, 2)),
    Row("pinv of low rank", lambda m, a, b: m.linalg.pinv(a @ b, rtol=[1e-9, 1e-8]), (real(2, 3, 2), real(2, 4))),
    linalg("complex cholesky", cplx(3, 3), given=definite, upper=True),
    linalg("complex solve", cplx(3, 3), cplx(3), given=heavy),
    Row(
        "complex solve_triangular",
        lambda m, a, b: (lg.linalg if m is lg else scipy.linalg).solve_triangular(heavy(a), b, "C"),
        (cplx(3, 3), cplx(3, 2)),
    ),
    Row("complex slogdet", lambda m, a: joined(m, m.linalg.slogdet(a)), (cplx(2, 3, 3),)),
    Row("complex lstsq", lambda m, a, b: joined(m, m.linalg.lstsq(a, b)[:2]), (cplx(13, 2), cplx(13, 5))),
    Row("complex lstsq of low rank", lambda m, a, b: m.linalg.lstsq(a @ b, a, 1e-9)[0], (cplx(9, 2), cplx(2, 3))),
    linalg("matrix_power", cplx(2, 3, 3), given=heavy, n=-5),
    linalg("matrix_power", real(3, 3), n=0),
    linalg("matrix_rank", whole(-1, 2, 9, 3, 2)),
    linalg("cond", cplx(2, 4, 3)),
    linalg("cond", real(2, 3, 3), p=1),
    linalg("tensorinv", real(6, 6), given=lambda a: heavy(a).reshape(6, 2, 3), ind=1),
    linalg("tensorsolve", real(6, 6), real(6), given=lambda a: heavy(a).reshape(2, 3, 6), axes=(1, 0)),
    Row("multi_dot", lambda m, *xs: m.linalg.multi_dot(xs), (real(4), real(4, 2), real(2, 5), real(5, 3))),
    linalg("vector_norm", cplx(2, 3, 4), axis=(0, 2)),
    linalg("vector_norm", cplx(2, 3), ord=3, keepdims=True),
    linalg("matrix_norm", cplx(2, 3, 4), ord="nuc"),
    linalg("cross", real(3, 2), real(3, 1), axis=0),
    linalg("diagonal", real(2, 3, 4), offset=1),
    linalg("trace", real(2, 3, 4), offset=-1),
    linalg("outer", real(3), real(2)),
    linalg("matmul", real(2, 3), real(3)),
    linalg("tensordot", real(2, 3), real(3, 2), axes=1),
    linalg("vecdot", cplx(3, 2), cplx(3, 1), axis=-2),
    linalg("matrix_transpose", real(2, 3, 4)),
]
