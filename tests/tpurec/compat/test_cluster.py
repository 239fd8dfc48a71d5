"""What `compat.cluster` takes for granted. Nothing here detects a pod or opens a socket."""

import inspect
import types

import jax
import pytest
import torch.distributed as dist
from jax._src import distributed, xla_bridge
from jax._src.clusters import ClusterEnv
from jax._src.lib import _jax

from tpurec.compat import cluster


def test_the_default_store_is_the_one_that_the_group_was_given():
    from torch.testing._internal.distributed import fake_pg  # noqa: F401  # registers "fake"

    dist.init_process_group("fake", store=(given := dist.HashStore()), rank=0, world_size=1)
    try:
        store = cluster.default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        store.set("key", "value")
        assert given.get("key") == b"value"
    finally:
        dist.destroy_process_group()


def test_jax_tells_that_it_has_started():
    jax.devices()
    assert cluster.has_jax_started() is True


def test_the_cpu_backend_is_made_with_collectives_on_the_address(monkeypatch):
    """JAX runs here already, so this checks the calls. tests/tpurec/processes makes them."""
    calls = []

    def record(owner, name):
        signature = inspect.signature(getattr(owner, name))
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(signature.bind(*a, **k)))

    assert "cpu" in xla_bridge._backend_factories
    assert "(distributed_client:" in _jax.make_gloo_tcp_collectives.__doc__
    assert "DistributedRuntimeClient, hostname:" in _jax.make_gloo_tcp_collectives.__doc__
    record(xla_bridge, "register_backend_factory")
    record(xla_bridge, "make_cpu_client")
    monkeypatch.setattr(distributed.global_state, "client", "client")
    monkeypatch.setattr(_jax, "make_gloo_tcp_collectives", lambda *arguments: arguments)
    cluster.bind_cpu_collectives("127.0.0.1")
    assert calls[0].arguments["name"] == "cpu"
    calls[0].arguments["factory"]()
    assert calls[1].arguments == {"collectives": ("client", "127.0.0.1")}


@pytest.mark.parametrize("is_pod", [True, False])
def test_jax_hands_on_what_a_detector_says(monkeypatch, is_pod):
    """All of JAX's own detectors are taken away, so that none can ask a metadata server."""
    detector = types.SimpleNamespace(
        __name__="Detector",
        opt_in_only_method=False,
        is_env_present=lambda: is_pod,
        get_coordinator_address=lambda timeout_secs, **_: f"host:{timeout_secs}",
        get_process_count=lambda: 4,
        get_process_id=lambda: 3,
        get_local_process_id=lambda: None,
    )
    assert "cls._cluster_types" in inspect.getsource(ClusterEnv)
    monkeypatch.setattr(ClusterEnv, "_cluster_types", [detector])
    assert cluster.detect_pod(7) == (("host:7", 4, 3) if is_pod else (None, None, None))
