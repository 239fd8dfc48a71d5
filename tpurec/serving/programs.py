"""A saved model as a few XLA programs of fixed sizes, from rows to probabilities."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
import torch
import torchrec
from jax.sharding import Mesh

from tpurec.dense.capture import capture
from tpurec.dense.graph import Graph
from tpurec.dense.precision import matmul_precision
from tpurec.embeddings.runtime.mesh import lower, replicated
from tpurec.serving.saved import SavedModel
from tpurec.serving.tables import Ids, ServedTables
from tpurec.tensors.conversion import to_numpy
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.rows import Rows
from tpurec.training.model.models import build_network, logits_of, table_configs

SMALLEST, GROWTH = 8, 4


class Size(NamedTuple):
    """The rows of a program, and its room for the ids of lists."""

    rows: int
    ids: int


class _LookedUp:
    """A stand-in for the `KeyedJaggedTensor`, which carries what the tables have made of it."""

    def __init__(self, pooled: torch.Tensor) -> None:
        self.pooled = pooled

    def stride(self) -> int:
        return len(self.pooled)

    def __getattr__(self, name: str) -> NoReturn:
        raise NotImplementedError(f"it uses KeyedJaggedTensor.{name}")

    def __getitem__(self, key: str) -> NoReturn:
        raise NotImplementedError(f"it reads the feature {key!r} itself")


class _Collection(torchrec.EmbeddingBagCollection):
    """A stand-in for the tables, which has no rows."""

    def forward(self, features: Any) -> torchrec.KeyedTensor:
        configs = self.embedding_bag_configs()
        keys, widths = (
            [own.feature_names[0] for own in configs],
            [own.embedding_dim for own in configs],
        )
        return torchrec.KeyedTensor(keys, widths, features.pooled)


class Programs:
    """The model of `saved` on `mesh`. It runs only once it has been `prepare`d."""

    def __init__(
        self, saved: SavedModel, encoding: Encoding, mesh: Mesh, largest: Size, precision: str
    ) -> None:
        self._encoding, self._mesh, self._precision = encoding, mesh, precision
        if encoding.table_sizes != [table["num_embeddings"] for table in saved.config["tables"]]:
            raise ValueError("its vocabularies and its tables differ in size")
        collection = _Collection(table_configs(saved.config), device=torch.device("meta"))
        with torch.random.fork_rng([]):  # the caller's draws do not depend on loading a model
            self._model = build_network(saved.config, collection).eval()
        self._dense = load_dense(self._model, collection, saved.weights)
        keys = {id(value): key for key, value in self._model.state_dict(keep_vars=True).items()}
        self._rows = [
            saved.weights[keys[id(bag.weight)]] for bag in collection.embedding_bags.values()
        ]
        lists = sum(bool(column.separator) for column in encoding.columns.sparse)
        in_int8 = self._rows[0].dtype == torch.uint8
        self.tables = ServedTables(saved.config["tables"], lists, in_int8, mesh, largest.rows)
        self.sizes = sizes_up_to(largest, mesh.size)
        self._compiled: dict[Size, Any] = {}
        self._held: tuple[list[jax.Array], list[jax.Array]] = [], []

    def prepare(self) -> None:
        """Compile every size, load the weights, and run each size once."""
        self._compiled = {size: self.lower(size).compile() for size in self.sizes}
        dense = jax.device_put(list(map(to_numpy, self._dense.values())), replicated(self._mesh))
        self._held, self._rows = (dense, self.tables.load(self._rows)), []
        for size in self.sizes:
            self._run(self._encoding.blank(1), size)
        self._check_rows_are_independent(self.sizes[0])

    def _check_rows_are_independent(self, size: Size) -> None:
        """The even rows must score the same when the odd ones change."""
        dense, ids = self._padded(self._encoding.blank(1), size)
        before = np.array(self._compiled[size](*self._held, dense, ids)[0])
        dense[1::2] = np.random.default_rng(0).normal(size=dense[1::2].shape)
        ids.single[1::2] = np.array(self._encoding.table_sizes[: ids.single.shape[1]]) - 1
        # Each list of the second row gets an id.
        lists = sum(bool(column.separator) for column in self._encoding.columns.sparse)
        count = min(lists * (size.rows > 1), size.ids)
        ids.bags[:count], ids.weights[:count] = lists + np.arange(count), 1
        after = np.array(self._compiled[size](*self._held, dense, ids)[0])
        if not np.allclose(before[::2], after[::2], rtol=1e-5, atol=0, equal_nan=True):
            raise ValueError(
                "a row's score depends on the other rows of its batch, which may be other "
                "requests. Look for statistics of the batch that are used in eval mode"
            )

    def lower(self, size: Size) -> jax.stages.Lowered:
        graph = self._capture(size.rows)

        def predict(weights: Any, stacks: Any, dense: jax.Array, ids: Ids) -> tuple[Any, Any]:
            with matmul_precision(self._precision):
                (logits,), holds = graph([dense, self.tables.lookup(stacks, ids), *weights], {})
            return jax.nn.sigmoid(logits.astype("float32")), holds

        weights = list(map(to_numpy, self._dense.values()))
        inputs = self._padded(self._encoding.blank(1), size)
        return lower_for(self._mesh, predict, weights, self.tables.stacks, *inputs)

    def _capture(self, rows: int) -> Graph:
        predict = logits_of(len(self._encoding.columns.labels))

        def tower(dense: torch.Tensor, pooled: torch.Tensor, *weights: torch.Tensor) -> Any:
            state = dict(zip(self._dense, weights, strict=True))

            def model(*inputs: object) -> object:
                return torch.func.functional_call(self._model, state, inputs)

            return predict(model, dense, _LookedUp(pooled))[1:]

        widths = self._encoding.num_dense, self.tables.width * len(self._encoding.features)
        inputs = [torch.empty(rows, width) for width in widths]
        try:
            graph = Graph(capture(tower, [*inputs, *self._dense.values()]))
        except (RuntimeError, AssertionError, TypeError) as error:
            raise ValueError(
                f"{error}. A served model may only hand its sparse features to its tables, and may "
                "not read those itself"
            ) from error
        if graph.is_random:
            raise ValueError("it draws random numbers in eval mode, so its scores would vary")
        return graph

    def _padded(self, rows: Rows, size: Size) -> tuple[np.ndarray, Ids]:
        """The padding repeats a row, which the model's own checks must accept anyway."""
        dense = np.empty((size.rows, rows.dense.shape[1]), np.float32)
        dense[: len(rows)], dense[len(rows) :] = rows.dense, rows.dense[0]
        return dense, self.tables.pack(rows, *size)

    def probabilities(self, rows: Rows) -> np.ndarray:
        """[rows, labels], by the smallest program that has room."""
        listed = sum(len(bag.flatten()) for bag in rows.bags)
        size = next(own for own in self.sizes if own.rows >= len(rows) and own.ids >= listed)
        probabilities, holds = self._run(rows, size)
        if not np.asarray(holds):
            raise ValueError("The model got an index out of range, or a value that torch refuses.")
        return probabilities[: len(rows)]

    def _run(self, rows: Rows, size: Size) -> tuple[np.ndarray, jax.Array]:
        probabilities, holds = self._compiled[size](*self._held, *self._padded(rows, size))
        return np.asarray(probabilities), holds


def load_dense(
    model: torch.nn.Module, tables: torch.nn.Module, weights: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """Load and return all of the model's weights but those of `tables`, which are on "meta"."""
    state, left_out = model.state_dict(keep_vars=True), set(map(id, tables.parameters()))
    if unlike := state.keys() ^ weights.keys():
        raise ValueError(f"its weights and its model differ in {min(unlike)!r}")
    saved = {key: weights[key] for key in state if id(state[key]) not in left_out}
    dense = {key: own[...] if hasattr(own, "shape") else own for key, own in saved.items()}
    try:
        model.load_state_dict(dense, strict=False)
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    for name, value in model.named_parameters():
        if not value.is_meta and not value.isfinite().all():
            raise ValueError(f"{name} has values that are not finite")
    named = [*model.named_parameters(), *model.named_buffers()]
    return {name: value.detach() for name, value in named if not value.is_meta}


def lower_for(mesh: Mesh, function: Callable[..., Any], *examples: Any) -> jax.stages.Lowered:
    """Its results, and its arguments that have no sharding, are whole on every device."""
    whole = replicated(mesh)

    def shape_of(own: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(own.shape, own.dtype, sharding=getattr(own, "sharding", whole))

    return lower(jax.jit(function, out_shardings=whole), mesh, *jax.tree.map(shape_of, examples))


def sizes_up_to(largest: Size, devices: int) -> list[Size]:
    """Each device gets equally many rows, and the room for ids grows with the rows."""
    steps = max(0, math.ceil(math.log(largest.rows / SMALLEST, GROWTH)))
    counts = [min(SMALLEST * GROWTH**step, largest.rows) for step in range(steps)] + [largest.rows]
    sizes = (
        Size(math.ceil(rows / devices) * devices, math.ceil(largest.ids * rows / largest.rows))
        for rows in counts
    )
    return sorted(set(sizes))
