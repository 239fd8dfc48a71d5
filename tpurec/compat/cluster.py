"""What joining processes needs of JAX and of `torch.distributed`, and neither offers in public.

JAX's private modules are imported at first use, so a lone process does not depend on them.
"""

import torch.distributed as dist


def default_store() -> dist.Store:
    """The key-value store of torch's default process group."""
    return dist.distributed_c10d._get_default_store()


def has_jax_started() -> bool:
    """Whether JAX has opened its devices, after which it cannot join other processes."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def bind_cpu_collectives(address: str) -> None:
    """Replace JAX's CPU backend, for the rest of the process, by one that listens on `address`.

    JAX has no setting for this, and listens wherever the host's name leads.
    """
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def make_client() -> _jax.Client:
        client = distributed.global_state.client
        assert client is not None
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, address))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def detect_pod(timeout_seconds: int) -> tuple[str | None, int | None, int | None]:
    """The first host, the number of hosts and this one's rank. It may ask a metadata server."""
    from jax._src.clusters import ClusterEnv

    detect = ClusterEnv.auto_detect_unset_distributed_params
    return detect(None, None, None, None, None, timeout_seconds)[:3]
