"""A next-item model as plain JSON, which its run keeps. It is made before torch loads."""

from typing import Any

from tpurec.training.next_item.catalogue import Catalogue
from tpurec.training.next_item.events import EventColumns
from tpurec.training.settings import NEXT_ITEM

TABLE = "items"

_ANOTHER_UNIT = 100
"""Times since 1970 that differ so much do not count in the same unit."""


def make_config(
    model: str,
    width: int,
    arguments: dict[str, object],
    columns: EventColumns,
    catalogue: Catalogue,
    latest_time: float,
) -> dict[str, object]:
    return {
        "task": NEXT_ITEM,
        "model": model,
        "arguments": arguments | {"num_heads": 1 if width % 2 else 2},
        "tables": [{"name": TABLE, "num_embeddings": len(catalogue), "embedding_dim": width}],
        "encoding": {
            "columns": columns._asdict(),
            "latest_time": latest_time,
            "catalogue": catalogue.to_json(),
        },
    }


def columns_of(config: dict[str, Any]) -> EventColumns:
    return EventColumns(**config["encoding"]["columns"])


def catalogue_of(config: dict[str, Any]) -> Catalogue:
    return Catalogue.from_json(config["encoding"]["catalogue"])


def takes_times(config: dict[str, Any]) -> bool:
    return config["model"] == "hstu" and columns_of(config).time is not None


def check_time_unit(config: dict[str, Any], latest: float) -> None:
    """The model has learned what the gaps between events mean."""
    trained = config["encoding"]["latest_time"]
    low, high = sorted((trained, latest))
    if takes_times(config) and high > 1e8 and high > _ANOTHER_UNIT * low:
        raise ValueError(
            f"The times reach {latest:.4g}, and in training they reached {trained:.4g}. Give them "
            "in the same unit. Dates count as seconds since 1970."
        )
