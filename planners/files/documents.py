"""Reads JSON and YAML, and the names and numbers in them, as people write them."""

import json
import re
import unicodedata
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from tpurec.planners.spec.bounded import read_limited

MAX_DOCUMENT_BYTES = 2**26

_NODE_BYTES = 8
_TEXT, _NULL, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("str", "null", "merge"))
_GROUPED = re.compile(r"[1-9]\d{0,2}(([,_' \u00a0\u202f\u2019]\d{3})+(\.0+)?|(\.\d{3}){2,})")
_LITERAL = re.compile(r"0x[0-9a-fA-F]{1,24}|[1-9](_?[0-9]){0,29}")
_PLAIN = re.compile(r"[-+]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})(e[-+]?\d{1,2})?", re.IGNORECASE)
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_SIZE = re.compile(r"(.*?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def is_structured(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".yaml", ".yml")


def read_structured(path: Path) -> Any:
    content = read_limited(path, MAX_DOCUMENT_BYTES)
    try:
        return json.loads(content) if path.suffix.lower() == ".json" else _load_yaml(content)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid {path.suffix[1:].upper()}: {error}") from None


def _load_yaml(content: bytes) -> Any:
    """Scalars stay text, since YAML would read 0100 as 64, 1.10 as 1.1 and no as False.

    Only a key's value may be null.
    """
    sizes: dict[yaml.Node, float] = {}

    def expanded_size(node: yaml.Node, is_value: bool = False) -> float:
        if isinstance(node, yaml.ScalarNode):
            if node.tag != _MERGE and not (is_value and node.tag == _NULL):
                node.tag = _TEXT
            return _NODE_BYTES + len(node.value)
        if node not in sizes:
            sizes[node] = float("inf")  # for an alias inside its own anchor
            if isinstance(node, yaml.MappingNode):
                parts = [expanded_size(key) + expanded_size(own, True) for key, own in node.value]
            else:
                parts = [expanded_size(item) for item in node.value]
            sizes[node] = _NODE_BYTES + sum(parts)
        return sizes[node]

    loader = yaml.SafeLoader(content)
    if (root := loader.get_single_node()) is None:
        return None
    if expanded_size(root, True) > MAX_DOCUMENT_BYTES:
        raise ValueError(
            f"with its aliases written out it is larger than {MAX_DOCUMENT_BYTES >> 20} MiB, the "
            "limit."
        )
    return loader.construct_document(root)


def field_name(text: object) -> str:
    """`Num Embeddings` is `num_embeddings`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", str(text)).strip().lower())


def as_list(value: Any) -> list[Any]:
    """A list as it is, a single value, or a cell such as `a b`, `1;30` or `["a", "b"]`."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    return [item for item in re.split(r"""[\s,;|\[\]()"']+""", value) if item]


def as_number(value: Any, name: str) -> Decimal:
    text = str(value).strip()
    if _LITERAL.fullmatch(text):
        return Decimal(int(text, 0))
    if _GROUPED.fullmatch(text):
        text = re.sub(r"\D", "", re.sub(r"\.0+$", "", text) if text.count(".") == 1 else text)
    if not _PLAIN.fullmatch(text):
        raise ValueError(f"{name} is {str(value)[:40]!r}; write a number such as 4300 or 2.5.")
    return Decimal(text)


def as_whole_number(value: Any, name: str) -> int:
    number = as_number(value, name)
    if isinstance(value, str) and _AMBIGUOUS.fullmatch(value.strip()):
        raise ValueError(f"{name} is {value!r}, in which the dot is ambiguous; write only digits.")
    if number != number.to_integral_value():
        raise ValueError(f"{name} is {value!r}; write a whole number.")
    return int(number)


def as_bytes(value: Any, name: str) -> int:
    """A size such as 1000000, `2 GiB` or `500MB`."""
    number, prefix, binary = _SIZE.fullmatch(str(value).strip()).groups()  # type: ignore[union-attr]
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(as_number(number, name) * (1024 if binary else 1000) ** power)


def as_bool(value: Any, name: str) -> bool:
    words = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
    words |= {"on": True, "off": False}
    if str(value).strip().lower() not in words:
        raise ValueError(f"{name} is {value!r}; write true or false.")
    return words[str(value).strip().lower()]
