import os

# Before anything imports jax: libtpu would otherwise ask a cloud metadata server where it is.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # it would write to the home folder
os.environ["TPUREC_CALIBRATION"] = "/nonexistent/calibration.json"  # not the developer's own

import logging
from pathlib import Path

import jax
import pytest
import torch

import tpurec
import tpurec.device

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def seeded_on_two_devices():
    torch.manual_seed(0)
    with tpurec.use_devices(2):
        yield


@pytest.fixture
def quick_xla():
    """For tiny programs, where compiling is most of the time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def emulated_tpu(monkeypatch, quick_xla):
    monkeypatch.setenv("TPUREC_EMULATE", "1")
    tpurec.device.claim()


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the public data in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def large_tables(monkeypatch):
    """Makes small tables take the paths of those too large to hold on the host."""
    monkeypatch.setattr("tpurec.embeddings.store.SMALL_ELEMENTS", 0)
    monkeypatch.setattr("tpurec.embeddings.store._BLOCK_ELEMENTS", 64)
    monkeypatch.setattr("tpurec.embeddings.kernels.xla.BLOCK_ELEMENTS", 48)


@pytest.fixture
def log(caplog):
    """The list of tpurec's log lines, as they happen."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    caplog.set_level("INFO", "tpurec")
    logging.getLogger("tpurec").addHandler(handler)
    yield lines
    logging.getLogger("tpurec").removeHandler(handler)


@pytest.fixture
def compilations():
    """The list of XLA compilations, as they happen."""
    import jax.monitoring

    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
