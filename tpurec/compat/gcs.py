"""The one request to Google Cloud Storage that its client has no method for."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from google.cloud.storage import Client


def is_zonal(client: "Client", bucket: str) -> bool:
    """It asks for the storage layout, the one record of a bucket that object roles may read."""
    layout = client._connection.api_request("GET", f"/b/{bucket}/storageLayout")
    return layout.get("locationType") == "zone"
