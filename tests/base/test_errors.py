"""Errors can be caught as built-in ones, and keep their kind on the way from a worker."""

import copy
import pickle
import pkgutil
import traceback
from importlib import import_module

import pytest
from distributed import Client

import locograd as lg
from locograd._base.errors import WorkerLost


def descendants(kind):
    return [kind, *(found for child in kind.__subclasses__() for found in descendants(child))]


for module in pkgutil.walk_packages(lg.__path__, "locograd."):  # some errors are in parts that load on demand
    if "._kernels." not in module.name:
        import_module(module.name)
KINDS = list(dict.fromkeys(descendants(lg.LocogradError)))


@pytest.mark.parametrize("kind", KINDS[1:])
def test_an_error_is_a_built_in_one_too_and_shows_its_own_name(kind):
    assert any(base.__module__ == "builtins" for base in kind.__mro__[: kind.__mro__.index(Exception)])
    shown = traceback.format_exception_only(kind("why"))[0].removesuffix(": why\n")
    assert pkgutil.resolve_name(shown) is kind


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_survives_pickling(kind):
    error = kind("why")
    error.add_note("where")
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), again.args, again.__notes__) == (kind, ("why",), ["where"])


def test_a_private_error_comes_back_from_a_worker_as_itself(client):
    def fail():
        from locograd._base.errors import WorkerLost

        error = WorkerLost("why")
        error.address = "there"
        raise error

    with pytest.raises(WorkerLost, match="why") as caught:
        client.submit(fail).result()
    assert caught.value.address == "there"


def test_the_error_for_a_lost_tensor_survives_pickling(shared_cluster):
    with Client(shared_cluster):
        persisted = lg.ones(1000, chunks=500).persist()
    with pytest.raises(lg.LocaleLostError, match="was closed") as caught:
        persisted.compute()
    for again in (pickle.loads(pickle.dumps(caught.value)), copy.deepcopy(caught.value)):
        assert (type(again), str(again)) == (type(caught.value), str(caught.value))
