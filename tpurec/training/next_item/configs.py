"""A next-item model as plain JSON, which its run keeps. It is made before torch loads."""

from typing import Any

import numpy as np

from tpurec.generative import DEPTH
from tpurec.generative.trie import Trie
from tpurec.training.inputs.columns.vocabularies import pack, unpack
from tpurec.training.next_item.catalogue import Catalogue
from tpurec.training.next_item.events import EventColumns
from tpurec.training.settings import NEXT_ITEM, SEMANTIC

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


def with_semantic_ids(
    config: dict[str, Any], codes: np.ndarray, codebook_size: int, beams: int | None
) -> dict[str, object]:
    """The codes' few embeddings are ordinary weights, so the model has no table."""
    arguments = {name: own for name, own in config["arguments"].items() if name != "num_heads"}
    arguments |= {"width": config["tables"][0]["embedding_dim"], "codebook_size": codebook_size}
    encoding = config["encoding"] | {"codes": pack(codes, "<u2")}
    return config | {"arguments": arguments, "beams": beams, "tables": [], "encoding": encoding}


def is_semantic(config: dict[str, Any]) -> bool:
    return config.get("model") == SEMANTIC


def codes_of(config: dict[str, Any]) -> np.ndarray:
    return unpack(config["encoding"]["codes"], "<u2").reshape(-1, DEPTH)


def trie_of(config: dict[str, Any]) -> Trie:
    return Trie(codes_of(config).astype(np.int64), config["arguments"]["codebook_size"])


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
