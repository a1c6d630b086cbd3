"""Rows for the functions that are composed of the table's ops. CI checks each once; the `large` tests do the rest."""

import numpy as np
import scipy.ndimage
import scipy.special

import locograd as lg
from tests.ops import complex_table, fft_table, linalg_table
from tests.ops.row import Row, between, called, flags, gappy, named, real, whole
from tests.ops.table import segment_oracle


def row(name, function, *inputs, oracle=None):
    return Row(name, function, inputs, oracle)


def flat(name, function, *inputs):
    """For several results, which are joined."""
    return Row(name, lambda m, *x: m.concatenate(list(function(m, *x)), None), inputs)


def rising(length):
    return lambda random: np.cumsum(random.uniform(0.3, 1, length)) - length / 3


def changed(name, arguments, *inputs):
    """For a function that changes its first argument."""

    def function(m, x, *others):
        getattr(m, name)(x := x.copy(), *arguments(*others))
        return x

    return Row(name, function, inputs)


def special(name, *inputs):
    return Row(name, lambda m, *x: getattr(lg.special, name)(*x), inputs, getattr(scipy.special, name))


def segments(name, function, empty):
    return Row(
        name,
        lambda m, x, ids: getattr(lg, name)(x, ids, 5),
        (real(8, 2), whole(-1, 4, 8)),
        segment_oracle(function, empty),
    )


def made(name, *arguments):
    return Row(name, lambda m: m.asarray(getattr(m, name)(*arguments)), ())


NUMERICS = [
    *named("interp", between(-3, 3, 7), rising(5), real(5)),
    row(
        "map_coordinates",
        lambda m, x, at: lg.map_coordinates(x, at),
        real(4, 5),
        between(-0.5, 3.5, 2, 6),
        oracle=lambda x, at: scipy.ndimage.map_coordinates(x, at, order=1),
    ),
    segments("segment_sum", np.sum, 0),
    segments("segment_mean", np.mean, np.nan),
    called("median", 1, on=real(3, 6)),
    called("nanmedian", 0, on=gappy(5, 3)),
    *named("quantile", real(9), between(0, 1, 2)),
    called("percentile", 30, 0, on=real(6, 2)),
    called("nanquantile", [0.2, 0.9], 1, keepdims=True, on=gappy(3, 6)),
    called("nanpercentile", 60, on=gappy(3, 4)),
    called("ptp", 0, on=real(4, 3)),
    row("average", lambda m, x, w: m.average(x, 1, w), real(3, 4), between(1, 2, 4)),
    row("cov", lambda m, x, w: m.cov(x, aweights=w), real(2, 6), between(1, 2, 6)),
    *named("corrcoef", real(3, 6)),
    *named("bincount", whole(0, 5, 9), real(9)),
    *named("digitize", real(7), rising(4)),
    row("histogram", lambda m, x, w: m.histogram(x, 3, weights=w, density=True)[0], real(9), between(1, 2, 9)),
    called("histogram_bin_edges", 4, on=real(6)),
    row("histogram2d", lambda m, x, y, w: m.histogram2d(x, y, 2, weights=w)[0], *[whole(0, 9, 8)] * 2, real(8)),
    row("histogramdd", lambda m, x: m.histogramdd(x, (2, 3))[0], whole(0, 9, 8, 2)),
    row("gradient", lambda m, f, x: m.gradient(f, x, axis=1, edge_order=2), real(2, 6), rising(6)),
    *named("trapezoid", real(2, 6), rising(6)),
    *named("ediff1d", real(5), real(2)),
    called("unwrap", on=between(-9, 9, 7)),
    called("cumulative_sum", axis=1, include_initial=True, on=real(2, 4)),
    called("cumulative_prod", include_initial=True, on=real(4)),
    *named("correlate polyval polyadd polysub polymul", real(3), real(6)),
    *named("polyder polyint poly vander", real(3)),
    row("polyfit", lambda m, x, y: m.polyfit(x, y, 2), rising(7), real(7)),
    *named("inner vdot vecdot cross kron", real(2, 3), real(2, 3)),
    *named("matvec", real(2, 3), real(3)),
    *named("vecmat", real(2), real(2, 3)),
    *named("fabs sinc i0 amax amin angle isposinf isneginf isreal iscomplex spacing", real(5)),
    *named("float_power logaddexp2 heaviside array_equiv", between(0.5, 2, 5), real(5)),
    flat("divmod", lambda m, x, y: m.divmod(x, y), real(5), between(0.5, 1, 5)),
    flat("modf", lambda m, x: m.modf(x), between(-4, 4, 5)),
    *named("lcm", whole(-9, 9, 6), whole(-9, 9, 6)),
    *named("bitwise_count bitwise_not", whole(-999, 999, 6)),
    *named("packbits", flags(11)),
    *named("unpackbits", whole(0, 256, 3, dtype="uint8")),
    *(made(name, 6) for name in ("bartlett", "blackman", "hamming", "hanning")),
    row("kaiser", lambda m, beta: m.kaiser(6, beta), between(2, 5)),
    *(special(name, between(-3, 3, 6)) for name in ("erfc", "erfcx", "expit", "i1", "log_ndtr", "ndtr")),
    *(special(name, between(0.1, 0.9, 6)) for name in ("digamma", "entr", "erfinv", "logit")),
    *(special(name, real(5), between(0.5, 2, 5)) for name in ("xlogy", "xlog1py")),
]

ARRANGING = [
    *named("atleast_1d atleast_2d atleast_3d fliplr flipud rot90 matrix_transpose diagflat", real(2, 3)),
    *named("array asarray", real(3)),
    *(row(name, lambda m, *x, name=name: getattr(m, name)(x), real(3), real(3)) for name in ("dstack", "column_stack")),
    row("block", lambda m, x, y: m.block([[x, y], [y, x]]), real(2, 1), real(2, 2)),
    *(
        row(name, lambda m, x, name=name: getattr(m, name)(x, 2)[1], real(2, 2, 4))
        for name in ("hsplit", "vsplit", "dsplit")
    ),
    row("unstack", lambda m, x: m.unstack(x, axis=1)[1], real(3, 2)),
    called("rollaxis", 2, 1, on=real(2, 3, 2)),
    called("resize", (2, 4), on=real(3)),
    row("apply_over_axes", lambda m, x: m.apply_over_axes(m.sum, x, [0, 2]), real(2, 3, 2)),
    *named("flatnonzero argwhere", flags(3, 4)),
    flat("nonzero", lambda m, x: m.nonzero(x), flags(3, 4)),
    *named("compress extract", flags(7), real(7)),
    row("trim_zeros", lambda m, x: m.trim_zeros(x * np.array([0, 1, 0, 1, 0, 0])), real(6)),
    row("select", lambda m, x, y: m.select([x > 0, y > 0], [x, y * y], 2), real(6), real(6)),
    *named("choose", whole(0, 3, 5), real(3, 5)),
    row("piecewise", lambda m, x: m.piecewise(x, [x < 0, x > 1], [m.sin, 2, m.sqrt]), real(7)),
    row("ravel_multi_index", lambda m, i: m.ravel_multi_index(tuple(i), (3, 4)), whole(0, 3, 2, 5)),
    flat("unravel_index", lambda m, i: m.unravel_index(i, (3, 4), "F"), whole(0, 12, 5)),
    row("ix_", lambda m, x, i, j: x[m.ix_(i, j)], real(3, 4), whole(0, 3, 2), flags(4)),
    *(
        row(name, lambda m, x, name=name: x[getattr(m, name)(x)], real(3, 3))
        for name in ("diag_indices_from", "tril_indices_from", "triu_indices_from")
    ),
    row("mask_indices", lambda m, x: x[m.mask_indices(3, m.triu, 1)], real(3, 3)),
    *(made(name, 3, 1, 4) for name in ("tril_indices", "triu_indices")),
    made("tri", 3, 4, 1),
    *(made(name, 3) for name in ("diag_indices", "identity")),
    made("indices", (2, 3)),
    made("fromfunction", lambda i, j: i - 2 * j, (2, 3)),
    made("fromiter", range(4), "float32"),
    made("frombuffer", b"abc", "uint8"),
    *(
        row(name, lambda m, a, b, f=name: getattr(m, f)(a, b, 4), *[between(0.5, 1, 2)] * 2)
        for name in ("logspace", "geomspace")
    ),
    *named("append", real(2, 2), real(3)),
    *named("delete", real(7), whole(-7, 7, 3)),
    *named("insert", real(5), whole(-5, 6, 3), real(3)),
    changed("put", lambda i, v: (i, v), real(2, 3), whole(0, 6, 3), real(2)),
    changed("place", lambda mask, v: (mask, v), real(8), flags(8), real(2)),
    changed("put_along_axis", lambda i, v: (i, v, 1), real(2, 4), whole(0, 4, 2, 1), real(2, 1)),
    changed("fill_diagonal", lambda v: (v, True), real(5, 2), real(2)),
    *named("lexsort", whole(0, 3, 2, 7)),
    *named("unique", real(2, 3)),
    row("unique_values", lambda m, x: m.sort(m.unique_values(x)), whole(0, 5, 8)),
    *(
        flat(name, lambda m, x, name=name: getattr(m, name)(x), whole(0, 5, 8))
        for name in ("unique_all", "unique_counts", "unique_inverse")
    ),
    *named("isin union1d intersect1d setdiff1d setxor1d", whole(0, 7, 6), whole(0, 7, 5)),
    row("partition", lambda m, x: m.partition(x, 2)[2], real(6)),
    row("argpartition", lambda m, x: m.argpartition(x, 2)[2], real(6)),
    *named("allclose array_equal", whole(0, 2, 2), whole(0, 2, 2)),
    *named("copy diag ravel squeeze transpose", real(3, 1)),
    *named("matmul", real(2, 3), real(3)),
    *named("from_dlpack ones_like zeros_like", whole(0, 9, 2, 3)),
    *(made(name, (2, 3)) for name in ("ones", "zeros")),
    *(row(name, lambda m, *x, name=name: getattr(m, name)(x), real(2, 3), real(2, 3)) for name in ("hstack", "vstack")),
    flat("array_split", lambda m, x: m.array_split(x, 3)[::-1], real(7)),
    flat("broadcast_arrays", lambda m, x, y: m.broadcast_arrays(x, y), real(2, 1), real(3)),
    flat("meshgrid", lambda m, x, y: m.meshgrid(x, y), real(2), real(3)),
    called("astype", "complex128", on=real(4)),
    called("permute_dims", (1, 2, 0), on=real(2, 3, 2)),
    called("reshape", (3, -1), on=real(2, 3)),
    called("swapaxes", 0, 2, on=real(2, 3, 2)),
    row("full", lambda m, x: m.full((2, 3), x), real(3)),
    row("full_like", lambda m, x: m.full_like(x, x[0]), real(2, 3)),
    row("repeat by a tensor", lambda m, x, counts: m.repeat(x, counts, 1), real(2, 6), whole(0, 4, 6)),
    row(
        "searchsorted sorter",
        lambda m, x, v: m.searchsorted(x, v, "right", m.argsort(x)),
        whole(0, 9, 7),
        whole(0, 9, 4),
    ),
]

COMPOSED = [*NUMERICS, *ARRANGING, *complex_table.COMPOSED, *linalg_table.COMPOSED, *fft_table.COMPOSED]
