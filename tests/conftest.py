import os
import tempfile

# Before anything imports jax: libtpu would otherwise ask a cloud metadata server where it is.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # workers share a GPU
os.environ["TPUREC_CALIBRATION"] = "/nonexistent/calibration.json"  # not the developer's own
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# Many tests compile the same programs, so all processes of a run share a cache. It starts empty.
if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
    _programs = tempfile.TemporaryDirectory(prefix="tpurec-programs-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _programs.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

import collections
import json
import logging
import re
import runpy
import signal
import sys
from pathlib import Path

import jax
import pytest
import torch

import tpurec
import tpurec.device
from tpurec.cli.main import main

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

_tpu_tests = collections.Counter()

signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job would ignore
runpy.run_path(str(Path(__file__).with_name("support") / "sitecustomize.py"))


def pytest_runtest_logreport(report):
    for tier in ("lowered", "libtpu"):
        if tier in report.keywords and (report.when == "call" or not report.passed):
            _tpu_tests[tier, report.outcome] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("libtpu"):
        pytest.importorskip("libtpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A host may have fewer GPUs than a test asks for."""
    is_short = call.excinfo and re.match(r"Asked for \d+ devices", str(call.excinfo.value))
    if is_short and jax.default_backend() != "cpu":
        call.excinfo = pytest.CallInfo.from_call(
            lambda: pytest.skip("needs more GPUs"), "call"
        ).excinfo
    return (yield)


def pytest_unconfigure(config):
    """The last line of a run says how far the TPU programs got, since skips are easy to miss."""
    if not _tpu_tests or hasattr(config, "workerinput"):
        return
    lowered, compiled = _tpu_tests["lowered", "passed"], _tpu_tests["libtpu", "passed"]
    if failed := _tpu_tests["lowered", "failed"] + _tpu_tests["libtpu", "failed"]:
        reached = f"FAILED in {failed} test(s)"
    elif compiled:
        reached = f"compiled by libtpu ({compiled} tests) and lowered ({lowered} tests)"
    else:
        skipped = _tpu_tests["libtpu", "skipped"]
        reached = f"lowered only ({lowered} tests); {skipped} tests that need libtpu were skipped"
    print(f"TPU programs: {reached}. None was run on a TPU.")


@pytest.fixture(autouse=True)
def without_lightning_s_cuda_check():
    """Its import asks for one that warns in every later test, if the GPU driver is a stub."""
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)


@pytest.fixture(autouse=True)
def seeded_on_two_devices():
    torch.manual_seed(0)
    with tpurec.use_devices(min(2, jax.device_count())):
        yield


def _quick_xla():
    """For tiny programs, where compiling is most of the time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


quick_xla = pytest.fixture(_quick_xla, name="quick_xla")
# For a module's shared run too, with which its tests' runs must agree exactly.
quick_xla_throughout = pytest.fixture(_quick_xla, scope="module", name="quick_xla_throughout")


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


@pytest.fixture(params=["sorted", "indexed"])
def both_mappings(request, monkeypatch):
    """Runs a test again with small mappings of ids on the paths of large ones."""
    if request.param == "indexed":
        monkeypatch.setattr("tpurec.modules.managed_collision.index.FEWEST_ROWS", 0)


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


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in this process. Gives its JSON, if any, or raises `SystemExit`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")  # which --devices sets

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tpurec", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed, run.stderr = capsys.readouterr()
        if stop.value.code:
            assert printed == ""
            raise stop.value
        return json.loads(printed) if "--json" in arguments else printed

    return run
