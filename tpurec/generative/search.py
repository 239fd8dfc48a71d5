"""Beam search for the next item, held to a trie. A prompt and all three steps are one program."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax.sharding import Mesh
from torch import Tensor, nn
from transformers import DynamicCache

from tpurec.dense.capture import capture
from tpurec.dense.graph import Graph
from tpurec.dense.precision import matmul_precision
from tpurec.embeddings.lookup.ranking import NO_ID
from tpurec.embeddings.runtime.mesh import lower, replicated, sharded
from tpurec.generative import DEPTH, MAX_BEAMS
from tpurec.generative.trie import Trie
from tpurec.tensors.conversion import to_numpy

_WIDE = 100, MAX_BEAMS
_SHORT = 6, 16, 64, 256
"""Most histories are far shorter than the longest."""


class Shape(NamedTuple):
    """A program's room for the beams of a user, and for the items of a history."""

    beams: int
    length: int


class BeamSearch:
    """Finds histories' best next items with a decoder like `decoder`, once weights are `load`ed.

    Args:
        beams: the least that a search keeps. A larger k widens it.
        users: so many are searched at once at that width, and fewer at a larger one.
    """

    def __init__(
        self,
        decoder: nn.Module,
        trie: Trie,
        max_history: int,
        beams: int,
        mesh: Mesh,
        users: int,
        precision: str,
    ) -> None:
        self.trie, self._beams, self._mesh, self._users = trie, beams, mesh, users
        self._module, self._precision = _Search(copy.deepcopy(decoder).eval(), trie), precision
        self.shapes = sorted(
            {Shape(beams, min(own, max_history)) for own in (*_SHORT, max_history)}
            | {Shape(max(beams, min(own, len(trie.items))), max_history) for own in _WIDE}
        )
        self._programs: dict[Shape, Any] = {}

    def load(self, weights: Mapping[str, Tensor]) -> None:
        own = [to_numpy(weights[name]) for name, _ in self._module.decoder.named_parameters()]
        placed = jax.device_put(own, replicated(self._mesh), may_alias=False)
        self._held = [*placed, *self._placed_nodes]

    @property
    def _nodes(self) -> list[np.ndarray]:
        return [self.trie.offsets, self.trie.tokens]

    @functools.cached_property
    def _placed_nodes(self) -> list[jax.Array]:
        """Unlike the weights, they never change."""
        return jax.device_put(self._nodes, replicated(self._mesh))

    def prepare(self) -> None:
        """Compile and run every shape, so that no search has to."""
        for shape in self.shapes:
            jax.block_until_ready(self._program(shape)(self._held, self._batch(shape)))

    def best(
        self, lengths: np.ndarray, items: np.ndarray, ks: np.ndarray, k: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scores and items of each history's best, [histories, k], filled up with -1.

        Args:
            lengths: of the histories, none of which is empty.
            items: one history after the other, without repeats. None is recommended again.
            ks: how many items each history wants, which sets the width of its search.
        """
        scores = np.full((len(ks), k), -np.inf, np.float32)
        found, ends = np.full(scores.shape, NO_ID), np.cumsum(lengths)
        widths = np.minimum(np.maximum(ks, self._beams), len(self.trie.items))
        beams, room = np.array(self.shapes).T
        fits = (widths[:, None] <= beams) & (lengths.clip(max=room.max())[:, None] <= room)
        smallest = fits.argmax(1)
        for place, shape in enumerate(self.shapes):
            chosen, size = np.flatnonzero(smallest == place), self._size(shape)
            for users in (chosen[at : at + size] for at in range(0, len(chosen), size)):
                histories = [items[ends[user] - lengths[user] : ends[user]] for user in users]
                best, leaves = self._search(shape, histories, widths[users])
                kept = slice(min(best.shape[1], k))
                scores[users, kept], found[users, kept] = best[:, kept], leaves[:, kept]
        return scores, np.where(scores == -np.inf, NO_ID, found)

    def _search(
        self, shape: Shape, histories: list[np.ndarray], widths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        trie, count, batch = self.trie, len(histories), self._batch(shape, histories, widths)
        scores, nodes, is_finite = map(np.asarray, self._program(shape)(self._held, batch))
        if not is_finite[:count].all():
            raise FloatingPointError("The model's scores are not finite.")
        return scores[:count], trie.items[nodes[:count] - trie.levels[-2]]

    def _size(self, shape: Shape) -> int:
        wanted = self._users * min(1, self._beams / shape.beams)
        return math.ceil(wanted / self._mesh.size) * self._mesh.size

    def _batch(
        self, shape: Shape, histories: Sequence[np.ndarray] = (), widths: np.ndarray | int = 1
    ) -> list[np.ndarray]:
        """The prompts, their lengths, the widths and the exhausted nodes, filled up with users."""
        users, count = self._size(shape), len(histories)
        tokens = np.zeros((users, DEPTH * shape.length), np.int32)
        lengths, beams = np.ones((2, users), np.int32)
        for user, history in enumerate(histories):
            prompt = self.trie.item_tokens[history[-shape.length :]].ravel()
            tokens[user, : len(prompt)], lengths[user] = prompt, len(prompt)
        beams[:count], owners = widths, np.repeat(np.arange(count), list(map(len, histories)))
        items = np.concatenate([np.empty(0, np.int64), *histories])
        return [tokens, lengths, beams, self.trie.exhausted(users, owners, items)]

    def _program(self, shape: Shape) -> Any:
        if shape not in self._programs:
            self._programs[shape] = self.lower(shape).compile()
        return self._programs[shape]

    def lower(self, shape: Shape) -> jax.stages.Lowered:
        weights = dict(self._module.named_parameters())
        held, batch = [*map(to_numpy, weights.values()), *self._nodes], self._batch(shape)

        def search(*operands: Tensor) -> tuple[Tensor, ...]:
            state = dict(zip(weights, operands, strict=False))
            inputs = shape.beams, *operands[len(weights) :]
            return torch.func.functional_call(self._module, state, inputs)

        graph = Graph(capture(search, list(map(torch.tensor, held + batch))))

        def program(held: list[jax.Array], batch: list[jax.Array]) -> list[jax.Array]:
            with matmul_precision(self._precision):
                return graph(held + batch, {})[0]

        operands = (
            [jax.ShapeDtypeStruct(own.shape, own.dtype, sharding=how(self._mesh)) for own in part]
            for part, how in ((held, replicated), (batch, sharded))
        )
        return lower(jax.jit(program), self._mesh, *operands)


class _Search(nn.Module):
    """A user's beams are further places of one sequence, each of which sees only the prompt and
    its own ancestors. So the prompt is read once, and its keys and values are never copied."""

    def __init__(self, decoder: Any, trie: Trie) -> None:
        super().__init__()
        self.decoder = decoder
        self._branches = [int(np.diff(trie.offsets_above(own)).max()) for own in range(DEPTH)]

    def forward(
        self,
        beams: int,
        offsets: Tensor,
        tokens: Tensor,
        prompts: Tensor,
        lengths: Tensor,
        widths: Tensor,
        exhausted: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The best leaves' scores and nodes, and whether a user's logits were all finite."""
        users, places, cache = len(prompts), torch.arange(prompts.shape[1]), DynamicCache()

        def read(new: Tensor, is_visible: Tensor, positions: Tensor) -> Tensor:
            return self.decoder.model(new, is_visible[:, None], positions, cache)[0]

        states = read(prompts, (places[:, None] >= places).expand(users, -1, -1), places[None])
        states = states.take_along_dim(lengths.long()[:, None, None] - 1, 1)
        is_visible = places < lengths[:, None, None]
        scores, nodes = torch.zeros(users, 1), torch.zeros(users, 1, dtype=torch.long)
        is_finite = torch.ones(users, dtype=torch.bool)
        for depth, branches in enumerate(self._branches):
            chances = self.decoder.lm_head(states).log_softmax(2)
            is_finite = is_finite & chances.sum((1, 2)).isfinite()
            children = offsets[nodes][:, :, None] + torch.arange(branches)
            stops = offsets[nodes + 1][:, :, None]
            is_child, children = children < stops, children.minimum(stops - 1)
            totals = scores[:, :, None] + chances.gather(2, tokens[children].long())
            children = children.flatten(1)
            is_left = (exhausted.gather(1, children >> 3).long() >> (children & 7)) & 1 == 0
            totals = totals.flatten(1).where(is_child.flatten(1) & is_left, -math.inf)

            count = min(beams, totals.shape[1])
            scores, best = totals.topk(count)
            scores = scores.where(torch.arange(count) < widths[:, None], -math.inf)
            nodes = children.gather(1, best)
            if depth < DEPTH - 1:
                inherited = is_visible.take_along_dim(best[:, :, None] // branches, 1)
                itself = torch.eye(count, dtype=torch.bool).expand(users, -1, -1)
                is_visible = torch.cat([inherited, itself], 2)
                states = read(
                    tokens[nodes], is_visible, (lengths + depth)[:, None].expand_as(nodes)
                )
        return scores, nodes, is_finite
