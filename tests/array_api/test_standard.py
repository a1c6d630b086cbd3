"""What makes `lg` an array API namespace. `make test-array-api` runs the standard's own suite."""

import ml_dtypes
import numpy as np
import pytest

import locograd as lg
from tests.support import assert_same


def test_a_tensor_gives_its_namespace():
    x = lg.ones(2)
    assert x.__array_namespace__() is x.__array_namespace__(api_version=lg.__array_api_version__) is lg
    with pytest.raises(ValueError, match=r"'2020\.01'"):
        x.__array_namespace__(api_version="2020.01")


def test_inspection_agrees_with_numpys():
    ours, numpys = lg.__array_namespace_info__(), np.__array_namespace_info__()
    assert ours.default_dtypes() == numpys.default_dtypes()
    for kind in (None, "numeric", "integral", ("bool", "complex floating")):
        assert ours.dtypes(kind=kind) == numpys.dtypes(kind=kind)
    assert all(getattr(lg, name) == dtype for name, dtype in numpys.dtypes().items())
    assert lg.ones((1,) * ours.capabilities()["max dimensions"]).sum().item() == 1
    assert lg.isdtype(lg.bfloat16, "real floating") and not lg.isdtype(lg.bfloat16, ("integral", lg.float16))
    with pytest.raises(ValueError, match="'floating'"):
        lg.isdtype(lg.float32, ("numeric", "floating"))


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16, lg.float32, lg.complex128], ids=str)
def test_finfo_gives_python_numbers(dtype):
    ours, numpys = lg.finfo(lg.ones(1, dtype)), ml_dtypes.finfo(np.ones(1, dtype).real.dtype)
    assert (ours.dtype, ours.bits, ours.eps, ours.max) == (numpys.dtype, numpys.bits, numpys.eps, numpys.max)
    assert type(ours.smallest_normal) is float
    with pytest.raises(ValueError, match="no integer"):
        lg.iinfo(dtype)


MAKERS = {
    "asarray": ([1],),
    "arange": (2,),
    "astype": (lg.ones(2), lg.int8),
    "empty": (2,),
    "eye": (2,),
    "full_like": (lg.ones(2), 3),
    "from_dlpack": (np.ones(2),),
    "linspace": (0, 1),
    "ones_like": (lg.ones(2),),
    "zeros": (2,),
}


@pytest.mark.parametrize("name", MAKERS)
def test_there_is_one_device(name):
    (device,) = lg.__array_namespace_info__().devices()
    assert getattr(lg, name)(*MAKERS[name], device=device).to_device(device).device == device
    with pytest.raises(ValueError, match=r"'cuda'.*locale="):
        getattr(lg, name)(*MAKERS[name], device="cuda")


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("name, arguments", [("asarray", ()), ("astype", (lg.float64,)), ("reshape", (-1,))])
def test_copy_decides_whether_a_write_reaches_the_original_and_the_gradient_always_does(name, arguments, copy):
    leaf = lg.ones(2, requires_grad=True)
    x = leaf * 2
    result = getattr(lg, name)(x, *arguments, copy=copy)
    result[0] = 5
    result.sum().backward()
    assert_same(x, [2.0 if copy else 5.0, 2.0])
    assert_same(leaf.grad, [0.0, 2.0])


def test_a_copy_that_is_forbidden_but_needed_is_refused():
    with pytest.raises(ValueError, match="copy=False"):
        lg.asarray(np.ones(2), copy=False)
    with pytest.raises(BufferError, match="copy=False"):
        lg.from_dlpack(np.ones(2), copy=False)
    with pytest.raises(BufferError, match="copy=False"):
        lg.ones(2).__dlpack__(copy=False)


def test_dlpack_copies_both_ways_and_loses_no_gradient(anywhere):
    array = np.arange(6.0)
    x = lg.from_dlpack(array[::2])
    array[:] = 0
    assert_same(np.from_dlpack(x.rechunk(2) + 1), [1.0, 3.0, 5.0])
    assert lg.from_dlpack(x.requires_grad_()) is x
    with pytest.raises(BufferError, match="gradient"):
        np.from_dlpack(x)


def test_complex_expm1_has_its_limits():
    assert_same(lg.expm1(lg.tensor([complex(np.inf, 0), complex(-np.inf, np.inf)])), [complex(np.inf, 0), -1])


def test_counts_in_a_tensor_are_checked():
    with pytest.raises(ValueError, match="negative"):
        lg.repeat(lg.ones(2), lg.tensor([1, -1]))
    assert lg.repeat(lg.ones(0), lg.zeros(0, int)).shape == lg.repeat(lg.ones(2), lg.zeros(2, int)).shape == (0,)
