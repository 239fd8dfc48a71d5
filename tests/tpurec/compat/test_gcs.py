"""What `compat.gcs` takes for granted. No client is started, since one would seek credentials."""

import inspect
from types import SimpleNamespace

import pytest
from google.cloud._http import JSONConnection
from google.cloud.storage import Client

from tpurec.compat import gcs


@pytest.mark.parametrize(("kind", "expected"), [("zone", True), ("region", False)])
def test_a_client_s_connection_takes_the_request(kind, expected):
    def api_request(*args):
        request = inspect.signature(JSONConnection.api_request).bind(None, *args).arguments
        assert (request["method"], request["path"]) == ("GET", "/b/bkt/storageLayout")
        return {"locationType": kind}

    unstarted = object.__new__(Client)
    unstarted._batch_stack = SimpleNamespace(top=None)
    unstarted._base_connection = SimpleNamespace(api_request=api_request)
    assert gcs.is_zonal(unstarted, "bkt") is expected
