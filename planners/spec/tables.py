"""A table as the planner sees it."""

import re
from dataclasses import dataclass
from typing import Literal

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

MAX_NUM_EMBEDDINGS = 2**48
MAX_WIDTH = 2**20
MAX_POOLING_FACTOR = 10**7
MAX_SKEW = 5

Slot = Literal["weight", "momentum1", "momentum2"]
"""A table's arrays: its weights, and its optimizer's first and second moments."""

Extent = Literal["element", "row"]

OPTIMIZER_STATE: dict[str, dict[Slot, Extent]] = {
    "sgd": {},
    "momentum": {"momentum1": "element"},
    "adagrad": {"momentum2": "element"},
    "rowwise_adagrad": {"momentum2": "row"},
    "rmsprop": {"momentum2": "element"},
    "rmsprop_momentum": {"momentum1": "element", "momentum2": "element"},
    "adam": {"momentum1": "element", "momentum2": "element"},
    "partial_rowwise_adam": {"momentum1": "element", "momentum2": "row"},
    "lamb": {"momentum1": "element", "momentum2": "element"},
    "partial_rowwise_lamb": {"momentum1": "element", "momentum2": "row"},
}
"""Whether each optimizer keeps a float32 for every element or for every row, by slot."""

SUMS_OVER_ROW = ("rowwise_adagrad", "partial_rowwise_adam", "lamb", "partial_rowwise_lamb")
"""Optimizers whose step for one element depends on the whole row."""


@dataclass(frozen=True)
class Table:
    """`pooling_factors` are the mean ids a bag, by feature; `collection` is the module's path.

    The k-th most popular id is drawn in proportion to k^-`skew`. A table that is not `pooled`
    returns a row for each id. A feature has `num_poolings` bags for each sample of the plan.
    """

    name: str
    num_embeddings: int
    embedding_dim: int
    pooling_factors: tuple[float, ...] = (1.0,)
    dtype: str = "float32"
    optimizer: str = "sgd"
    collection: str = ""
    skew: float = 0.0
    pooled: bool = True
    num_poolings: float = 1.0

    def __post_init__(self) -> None:
        for field, most in (("num_embeddings", MAX_NUM_EMBEDDINGS), ("embedding_dim", MAX_WIDTH)):
            size = getattr(self, field)
            if not isinstance(size, int) or not 1 <= size <= most:
                raise ValueError(
                    f"Table {self.name!r} has {field}={size!r}; give a whole number of at least 1 "
                    f"and at most {most:,}."
                )
        for field, values, most in (
            ("pooling_factors", self.pooling_factors, MAX_POOLING_FACTOR),
            ("skew", [self.skew], MAX_SKEW),
            ("num_poolings", [self.num_poolings], 2**32),
        ):
            if not values or not all(0 <= value <= most for value in values):
                raise ValueError(
                    f"Table {self.name!r} has {field}={getattr(self, field)!r}; give numbers from "
                    f"0 to {most:,}."
                )
        for field, known in (("dtype", DTYPE_BYTES), ("optimizer", OPTIMIZER_STATE)):
            if getattr(self, field) not in known:
                raise ValueError(
                    f"Table {self.name!r} has {field} {getattr(self, field)!r}; "
                    f"choose one of {', '.join(known)}."
                )

    @property
    def path(self) -> str:
        """A name that is unique in a model, where two collections may share a table name."""
        if "(" in self.collection and (group := re.fullmatch(r"(|.*\.)\(.*\)", self.collection)):
            return group[1] + self.name
        return f"{self.collection}.{self.name}" if self.collection else self.name

    @property
    def nbytes(self) -> int:
        return self.num_embeddings * row_bytes(self.embedding_dim, self.dtype, self.optimizer)


def group_name(first: str, prefix: str = "") -> str:
    """The `collection` of embedding modules that are stacked together, and go by their paths."""
    return f"{prefix}({first})"


def row_bytes(width: int, dtype: str, optimizer: str) -> int:
    """The size of one row with its optimizer state."""
    extents = OPTIMIZER_STATE[optimizer].values()
    return width * DTYPE_BYTES[dtype] + sum(4 * (width if e == "element" else 1) for e in extents)
