"""Inside a transform, DataArrays and Datasets are aligned as they are outside it."""

import numpy as np
import pytest
import xarray as xr

import locograd as lg

NORTHWARD = xr.DataArray([1.0, 2.0, 4.0], {"lat": [0, 30, 60]})
SOUTHWARD = xr.DataArray([10.0, 20.0, 50.0], {"lat": [60, 30, 0]})
GAP = NORTHWARD - SOUTHWARD
SERIES = xr.DataArray(np.arange(9.0).reshape(3, 3) ** 2, {"time": [5, 6, 7], "lat": [60, 30, 0]})


def assert_labelled(found, expected):
    xr.testing.assert_allclose(found.compute(), expected)


def misfit(a, b):
    return ((a - b) ** 2).sum()


@pytest.mark.parametrize("given", [lambda a: a, lambda a: lg.from_xarray(a.chunk(2))], ids=["NumPy", "tensors"])
def test_grad_aligns_by_label(given, anywhere):
    value, (in_a, in_b) = lg.value_and_grad(misfit, (0, 1))(given(NORTHWARD), given(SOUTHWARD))
    assert value.item() == (GAP**2).sum()
    assert_labelled(in_a, 2 * GAP)
    assert_labelled(in_b, -2 * GAP[::-1])
    assert_labelled(lg.grad(misfit)(given(NORTHWARD), given(SOUTHWARD)), 2 * GAP)


def test_jvp_aligns_its_primals_and_its_tangents(anywhere):
    value, slope = lg.jvp(lambda a, b: a * b, (NORTHWARD, SOUTHWARD), (SOUTHWARD, NORTHWARD))
    assert_labelled(value, NORTHWARD * SOUTHWARD)
    assert_labelled(slope, NORTHWARD**2 + SOUTHWARD**2)
    assert_labelled(lg.jvp(lambda a: 2 * a, (SERIES,), (SERIES.T,))[1], 2 * SERIES)
    with pytest.raises(lg.ShapeError, match="different labels along 'lat'"):
        lg.jvp(lambda a: a, (NORTHWARD,), (NORTHWARD.assign_coords(lat=[0, 30, 61]),))


def test_a_dataset_is_a_nest_and_derivatives_of_labelled_arrays_nest():
    fields = xr.Dataset({"u": NORTHWARD, "v": SERIES.sortby("lat"), "zone": ("lat", list("abc"))}, {"depth": [1, 2]})
    found = lg.grad(lambda d: misfit(d.u, SOUTHWARD) + d.v.sel(time=6).sum())(fields)
    assert_labelled(found, fields.assign(u=2 * GAP, v=0 * fields.v + (fields.time == 6)))
    second = lg.grad(lambda a: (lg.grad(lambda b: (b**3).sum())(a) * SOUTHWARD).sum())(NORTHWARD)
    assert_labelled(second, 6 * NORTHWARD * SOUTHWARD)


def test_scan_aligns_its_carry_and_its_rows(anywhere):
    def step(carry, rows):
        carry = rows[0] - carry + rows[1] * SOUTHWARD  # in the rows' order of latitudes
        return carry, carry

    last, states = lg.scan(step, NORTHWARD, (SERIES, SERIES.T[::-1, ::-1]))
    carry, expected = NORTHWARD, []
    for row in SERIES.drop_vars("time"):
        carry = step(carry, (row, row))[0]
        expected.append(carry)
    assert_labelled(last, carry.sortby("lat"))
    assert_labelled(states, xr.concat(expected, SERIES.time))


def test_scan_labels_a_plain_carry_as_it_comes_out_and_takes_datasets():
    total, sums = lg.scan(lambda c, row: (c + row.a, row.a.sum()), np.zeros(3), xr.Dataset({"a": SERIES}))
    assert_labelled(total, SERIES.sum("time"))
    assert_labelled(sums, SERIES.sum("lat"))
    assert lg.scan(lambda c, _: (c, c), NORTHWARD, length=2)[1].dims == ("step", "lat")
    with pytest.raises(lg.ShapeError, match="runs along 'time'"):
        lg.scan(lambda c, _: (c, None), 0.0, (SERIES, NORTHWARD))


def test_the_gradient_of_a_labelled_scan():
    def loss(start):
        return (lg.scan(lambda c, _: (SOUTHWARD * c, None), start, length=2)[0] * NORTHWARD).sum()

    assert_labelled(lg.grad(loss)(NORTHWARD), NORTHWARD * SOUTHWARD**2)
    lg.testing.check_grad(lambda start: loss(start.sel(lat=[60, 0, 30]).sortby("lat")), NORTHWARD)
