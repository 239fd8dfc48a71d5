"""Google's clients and JAX's detection of pods ask metadata servers.

So these tests are collected only where loopback is the whole network. tests/test_isolated.py runs
them there.
"""

import os

import psutil
import pytest
from gcs import start_cloud

IS_ISOLATED = "TPUREC_TESTS_ISOLATED" in os.environ and [
    name for name, interface in psutil.net_if_stats().items() if interface.isup
] == ["lo"]

collect_ignore_glob = [] if IS_ISOLATED else ["test_*.py"]


@pytest.fixture(scope="session")
def _cloud():
    assert IS_ISOLATED, "Run these through tests/test_isolated.py."
    with start_cloud() as cloud:
        os.environ.update(cloud.environment())
        yield cloud


@pytest.fixture(autouse=True)
def cloud(_cloud):
    _cloud.reset()
    yield _cloud
    assert not _cloud.requests("unknown")  # such as a rename
    assert not [name for name in _cloud.requests("write") if "lock" in name]
