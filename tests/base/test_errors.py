"""Errors show names that users can catch, and keep their kind on the way from a worker."""

import builtins
import copy
import pickle
import pkgutil
import traceback
from importlib import import_module
from operator import attrgetter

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


@pytest.mark.parametrize("kind", KINDS)
def test_the_name_in_a_traceback_is_public_and_catches_the_error(kind):
    shown = traceback.format_exception_only(kind("why"))[0].removesuffix(": why\n")
    assert "._" not in shown
    found = attrgetter(shown.removeprefix("locograd."))(lg) if "." in shown else getattr(builtins, shown)
    assert issubclass(kind, found) and found is not Exception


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


def test_a_users_own_error_keeps_its_name():
    class _Mine(lg.ShapeError):
        pass

    assert _Mine.__name__ == "_Mine"


def test_the_error_for_a_lost_tensor_survives_pickling(shared_cluster):
    with Client(shared_cluster):
        persisted = lg.ones(1000, chunks=500).persist()
    with pytest.raises(lg.LocaleLostError, match="was closed") as caught:
        persisted.compute()
    for again in (pickle.loads(pickle.dumps(caught.value)), copy.deepcopy(caught.value)):
        assert (type(again), str(again), again.what) == (type(caught.value), str(caught.value), caught.value.what)
