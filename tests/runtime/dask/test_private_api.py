"""A Dask that has changed what locograd relies on is refused at start-up, by name."""

import importlib

import dask._task_spec
import distributed.utils_comm
import pytest

import locograd as lg
from locograd import _runtime

ADVICE = r".*pip install 'distributed=="


def test_a_missing_name_is_found_on_import(monkeypatch):
    monkeypatch.delattr(dask._task_spec, "convert_legacy_graph")
    with pytest.raises(ImportError, match="dask._task_spec has no convert_legacy_graph" + ADVICE):
        importlib.reload(_runtime)


def test_a_changed_parameter_is_found_on_import(monkeypatch):
    monkeypatch.setattr(distributed.utils_comm, "gather_from_workers", lambda who_has, rpc, *, sender=None: None)
    with pytest.raises(ImportError, match=r"gather_from_workers\(who\)" + ADVICE):
        importlib.reload(_runtime)


def test_a_changed_client_is_refused(client, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(lg.LocogradError, match="no _periodic_callbacks" + ADVICE):
        patch.delattr(client, "_periodic_callbacks")
        lg.locales()


def test_a_changed_scheduler_is_refused(shared_cluster, client, monkeypatch):
    monkeypatch.delitem(shared_cluster.scheduler.handlers, "update_data")
    with pytest.raises(lg.LocogradError, match="its scheduler has no handlers.update_data" + ADVICE):
        lg.locales()


def test_a_changed_worker_is_refused(client):
    client.run(lambda dask_worker: setattr(dask_worker, "kept", vars(dask_worker).pop("connection_args")))
    try:
        with pytest.raises(lg.LocogradError, match=r"worker \S+ has no connection_args" + ADVICE):
            lg.locales()
    finally:
        client.run(lambda dask_worker: setattr(dask_worker, "connection_args", vars(dask_worker).pop("kept")))
