"""Checks SciPy's own functions on chunked tensors on a cluster, and prints the manual's table of them.

It is a program because SciPy reads SCIPY_ARRAY_API when it is imported:
``SCIPY_ARRAY_API=1 python -m tests.array_api.scipy_functions``.
"""

import sys
from collections import defaultdict
from operator import attrgetter

import numpy as np
import pytest
import scipy
import sklearn
from sklearn import decomposition, linear_model, preprocessing

import locograd as lg
from tests.ops.row import Row, between, cplx, normal_like, real
from tests.ops.test_table import generator
from tests.support import assert_same


def calls(module, names, *inputs, then=lambda result: result, **options):
    """The same call for each of the `names`; `then` picks from its result."""

    def row(name):
        return Row(f"{module}.{name}", lambda *x: then(attrgetter(name)(getattr(scipy, module))(*x, **options)), inputs)

    return [row(name) for name in names.split()]


def call(name, arguments, *inputs):
    return Row(name, lambda *x: arguments(attrgetter(name)(scipy), *x), inputs)


table, positive, share = real(24, 3), between(0.5, 2, 24, 3), between(0.1, 0.9, 6, 3)
series, grid = real(17), real(6, 8)
Rotation = "spatial.transform.Rotation"

CASES = [
    call("cluster.vq.whiten", lambda f, x: f(x), table),
    *calls("constants", "lambda2nu nu2lambda", positive),
    *calls("constants", "convert_temperature", table, old_scale="Celsius", new_scale="Fahrenheit"),
    *calls("fft", "fft ifft fft2 ifft2 fftn ifftn irfft irfft2 irfftn hfft", cplx(6, 8)),
    *calls("fft", "rfft rfft2 rfftn ihfft fftshift ifftshift hfft2", grid),
    *calls("fft", "fht ifht", between(0.5, 2, 16), dln=0.1, mu=0.5),
    *calls("integrate", "trapezoid cumulative_trapezoid cumulative_simpson romb", series),
    *calls("linalg", "block_diag", real(3, 2), real(2, 2)),
    *calls("linalg", "fiedler", series),
    *calls("linalg", "orthogonal_procrustes", real(6, 3), real(6, 3)),
    *calls("optimize", "rosen rosen_der rosen_hess", series),
    *calls("optimize", "rosen_hess_prod", series, series),
    *calls("signal", "fftconvolve oaconvolve", series, real(5)),
    *calls("signal", "hilbert envelope", real(16)),
    *calls("signal", "hilbert2", grid),
    *calls("signal", "resample", real(16), num=24),
    *calls("signal", "gauss_spline", series, n=3),
    *calls("signal", "vectorstrength", series, period=0.7),
    *calls("special", "erf erfc erfcx expit i0 i1 ndtr log_ndtr logsumexp softmax log_softmax", grid),
    *calls("special", "erfinv logit gammaln psi digamma entr", share),
    *calls("special", "xlogy rel_entr xlog1py", share, share),
    *calls("stats", "skew kurtosis sem zscore tmean tvar tstd tsem tmin tmax iqr median_abs_deviation", table),
    *calls("stats", "gmean hmean gstd gzscore variation entropy differential_entropy", positive),
    *calls("stats", "circmean circvar circstd kstat kstatvar lmoment", table),
    *calls("stats", "pmean", positive, p=1.5),
    *calls("stats", "moment", table, order=3),
    *calls("stats", "trim_mean", table, proportiontocut=0.2),
    *calls("stats", "quantile", table, p=0.3),
    *calls("stats", "zmap", table, table),
    *calls("stats", "describe", table, then=lambda result: result[2:]),
    *calls("stats", "directional_stats", table, then=attrgetter("mean_direction", "mean_resultant_length")),
    *calls("stats", "false_discovery_control", share),
    *calls("stats", "skewtest kurtosistest", table, then=attrgetter("statistic", "pvalue")),
    call("stats.boxcox_llf", lambda f, x: f(0.5, x), positive),
    call("stats.yeojohnson_llf", lambda f, x: f(0.5, x), table),
    call(f"{Rotation}.from_quat", lambda f, x: f(x).as_matrix(), real(5, 4)),
    call(f"{Rotation}.from_rotvec", lambda f, x: f(x).as_quat(), real(5, 3)),
    call(f"{Rotation}.from_euler", lambda f, x: f("xyz", x).as_rotvec(), real(5, 3)),
    call(f"{Rotation}.from_mrp", lambda f, x, v: f(x).apply(v), real(5, 3), real(5, 3)),
]
ESTIMATORS = [
    Row("PCA", lambda x: decomposition.PCA(2, svd_solver="full").fit_transform(x), (table,)),
    Row("Ridge", lambda x, y: linear_model.Ridge(solver="svd").fit(x, y).predict(x), (table, real(24))),
    Row("StandardScaler", lambda x: preprocessing.StandardScaler().fit_transform(x), (table,)),
]
# Inside, these hand an array to compiled code.
REFUSED = [*calls("fft", "dct", grid), *calls("signal", "detrend", series), *calls("stats", "ttest_ind", table, table)]


def parts(result):
    return list(result) if isinstance(result, tuple) else [result]


def check(case):
    """The values are SciPy's on NumPy's arrays, and the gradient agrees with finite differences of those."""
    print(case.name, file=sys.stderr)  # the last is the one that failed
    random = generator(case)
    arrays = case.arrays(random)
    expected = parts(case.function(*arrays))
    weights = [normal_like(random, part) for part in expected]
    leaves = [lg.tensor(x, chunks=[n * 2 // 3 or 1 for n in x.shape], requires_grad=True) for x in arrays]
    results = parts(case.function(*leaves))
    sum(lg.real(part * weight).sum() for part, weight in zip(results, weights, strict=True)).backward()
    found = lg.compute(*results, *(leaf.grad for leaf in leaves))
    for value, wanted in zip(found[: len(results)], expected, strict=True):
        assert_same(value, wanted, 1e-9)

    for i, grad in enumerate(found[len(results) :]):
        line = normal_like(random, grad)
        ahead, behind = (
            parts(case.function(*arrays[:i], arrays[i] + h * line, *arrays[i + 1 :])) for h in (1e-6, -1e-6)
        )
        slope = sum(np.sum((a - b) * w).real for a, b, w in zip(ahead, behind, weights, strict=True)) / 2e-6
        np.testing.assert_allclose(np.vdot(grad, line).real, slope, rtol=1e-5, atol=1e-7)


def table_of(names):
    modules = defaultdict(list)
    for name in sorted(names):
        module, function = name.replace("Rotation.", "Rotation:").rsplit(".", 1)
        modules[module].append(f"`{function.replace(':', '.')}`")
    rows = [f"| `scipy.{module}` | {', '.join(functions)} |" for module, functions in modules.items()]
    return "\n".join(["| Module | Functions |", "|---|---|", *rows])


def main():
    """With ``--quick``, most are checked without a cluster."""
    on_cluster = CASES[::12] if "--quick" in sys.argv else CASES
    with sklearn.config_context(array_api_dispatch=True):
        for case in ESTIMATORS:
            check(case)
    for case in REFUSED:
        with pytest.raises(lg.LocogradError, match="would lose this tensor's gradient"):
            check(case)
    for case in CASES:
        if case not in on_cluster:
            check(case)
    with lg.local_cluster(2):
        for case in on_cluster:
            check(case)
    print(table_of(case.name for case in CASES))


if __name__ == "__main__":
    main()
