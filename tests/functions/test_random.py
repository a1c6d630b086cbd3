"""Random numbers depend on the seed, the draw and the index, and on nothing else."""

import numpy as np
import pytest
import scipy.stats

import locograd as lg
from locograd._backends.namespace import HOST
from locograd._ops.random import philox
from locograd.nn import functional
from tests.support import assert_same, random_chunks


@pytest.mark.parametrize(
    ("index", "draw", "seed", "bits"),
    [
        (0, 0, 0, 0xE169C58D_6627E8D5),
        (2**64 - 1, 2**64 - 1, 2**64 - 1, 0x41C83B0E_408F276D),
        (0x85A308D3_243F6A88, 0x03707344_13198A2E, 0x299F31D0_A4093822, 0x94FDCCEB_D16CFE09),
    ],
)
def test_philox_gives_the_known_answers_of_its_authors(index, draw, seed, bits):
    assert philox(HOST, np.array([index], "uint64"), seed, draw).item() == bits


def test_golden_values():
    assert lg.random.uniform(size=1).item() == (0xE169C58D_6627E8D5 >> 11) / 2**53
    lg.random.seed(7)
    assert lg.random.integers(0, 100, 5).compute().tolist() == [97, 3, 4, 86, 2]
    assert lg.random.normal(size=2).compute().tolist() == pytest.approx(
        [0.36378878270252196, 0.33612801257247926], rel=1e-12
    )


@pytest.mark.parametrize("name", ["uniform", "normal", "integers"])
def test_values_depend_on_neither_chunks_nor_kernels(name, pretend, tune):
    def draw(chunks):
        lg.random.seed(3)
        return getattr(lg.random, name)(1, 9, (6, 7, 2), chunks=chunks).compute()

    expected, random = draw(None), np.random.default_rng(0)
    pretend(3)
    for compiled in (False, True):
        tune(compiled=compiled)
        assert_same(draw(random_chunks(random, expected.shape)), expected, 1e-14)


def test_distributions():
    assert scipy.stats.kstest(lg.random.uniform(2, 5, 20_000).compute(), "uniform", (2, 3)).pvalue > 0.01
    assert scipy.stats.kstest(lg.random.normal(2, 5, 20_000).compute(), scipy.stats.norm(2, 5).cdf).pvalue > 0.01
    dice = lg.random.integers(-3, 2, 20_000, "int8", endpoint=True).compute()
    assert (dice.min(), dice.max(), dice.dtype) == (-3, 2, "int8")
    assert scipy.stats.chisquare(np.bincount(dice + 3)).pvalue > 0.01
    assert lg.random.uniform(size=20_000, dtype="float16").max().item() < 1


def test_a_draw_repeats_when_computed_again_and_the_next_one_differs():
    first, second = lg.random.normal(size=9), lg.random.normal(size=9)
    assert_same(first, first.compute())
    assert (first != second).all()


def test_dropout_masks_differ_between_chunks_and_between_steps(anywhere):
    ones = lg.ones(2000, chunks=1000)
    first, second = (functional.dropout(ones, 0.5).compute() for _ in range(2))
    assert set(first) == {0, 2}
    assert 0.44 < (first[:1000] == first[1000:]).mean() < 0.56
    assert 0.44 < (first == second).mean() < 0.56
