"""A cluster whose scheduler, workers and client share a file system and nothing else, and talk over TLS."""

import numpy as np
import pytest

pytestmark = [pytest.mark.network, pytest.mark.timeout(600)]


def test_each_worker_is_a_host_of_its_own_reached_over_tls(report):
    assert len({address.rpartition(":")[0] for address in report["addresses"]}) == 8
    assert all(address.startswith("tls://10.77.0.") for address in report["addresses"])
    assert report["sharing"] == 0


def test_training_gives_one_processs_losses_though_hosts_retire_and_one_dies(report):
    np.testing.assert_allclose(report["losses"], report["expected losses"], rtol=0, atol=1e-8)
    [replay] = report["replays"]
    assert "replaying" in replay and "on 2 locales" in replay


@pytest.mark.parametrize("count", [2, 4, 8])
def test_a_locale_sends_what_a_ring_would(count, report):
    steps = np.array(report["sent"][str(count)]) / report["gradient bytes"]
    ratios = np.median(steps, axis=0)  # a replica is copied beside some of them
    ideal = 2 * (count - 1) / count
    print(f"\n{count} locales sent {ratios.min():.3f} to {ratios.max():.3f} gradients a step; a ring sends {ideal}")
    assert ideal <= ratios.min() and ratios.max() < 1.1 * ideal


def test_a_gradient_over_more_data_than_the_workers_have_memory(report):
    assert report["data over memory"] > 1.2
    np.testing.assert_allclose(report["gradient"], report["expected gradient"], rtol=1e-9)


@pytest.mark.parametrize("use", ["from_zarr", "from_npy", "to_zarr", "save"])
def test_a_path_that_only_the_client_sees_is_named(use, report):
    message = report["refusals"][use]
    assert "/private/" in message and "worker" in message and ("cannot see" in message or "does not see" in message)


def test_ending_the_script_ends_the_cluster(report):
    assert report["left running"] == []
