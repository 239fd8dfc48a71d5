"""`load(..., strict=False)`: cuts a checkpoint down to what fits a model, and names the rest."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tpurec.checkpoints.contents import Contents
from tpurec.checkpoints.matching import hooked_prefixes, optimizer_misfits, shape_of, some
from tpurec.checkpoints.optimizers import Optimizers
from tpurec.checkpoints.resizing import grow_table, managed_among, tables_in
from tpurec.compat import managed_collision as mch
from tpurec.compat.state_dicts import is_extra_state
from tpurec.embeddings import store
from tpurec.tensors.parameter import TableParameter

logger = logging.getLogger("tpurec")

_MISSING = "It lacks {}."
_UNEXPECTED = "The model has no {}."
_SHAPES = "Shapes differ: {}."
_SHRUNK = "These tables have fewer rows than were saved: {}."
_WIDTHS = "These tables have another width: {}."
_PAIRS = "A table and its id mapping load only together, and they do not both fit for {}."
_STATE = "The optimizer state was left as it is for {}."
_WARMUPS = "It has the state of {} WarmupOptimizers, so those that were passed start afresh."


class PartialLoad:
    """The part of `contents` that a model can take. Making one removes the rest from `contents`.

    A module with a load hook may rename or resize its entries, so it is offered them first.
    """

    def __init__(self, contents: Contents, model: nn.Module, optimizers: Optimizers) -> None:
        self._contents, self._optimizers = contents, optimizers
        self._current, self._tables = model.state_dict(keep_vars=True), tables_in(model)
        self._left_out: dict[str, list[str]] = defaultdict(list)
        self._explained: set[str] = set()
        self._offered: list[str] = []
        self._managed = managed_among(self._tables, model)
        self._fit_mappings(dict(mch.state_keys(model)))
        hooked = hooked_prefixes(model)
        for key in list(contents.weights):
            self._fit_entry(key, has_hook=key.startswith(hooked))
        self._fit_optimizers()

    def _drop(self, key: str) -> None:
        self._contents.weights.pop(key, None)
        self._contents.trained.pop(key, None)
        self._explained.add(key)

    def _fits(self, key: str) -> bool:
        here = self._current[key]
        if is_extra_state(key) or is_lazy(here):
            return True
        return shape_of(self._contents.weights[key]) == shape_of(here)

    def _has_grown(self, key: str) -> bool:
        saved, here = shape_of(self._contents.weights[key]), self._tables.get(key)
        if not saved or here is None or here.is_meta:
            return False
        return 0 < saved[0] < len(here) and saved[1:] == here.shape[1:]

    def _grow(self, key: str) -> None:
        rows, shares_last = self._contents.weights[key].shape[0], key in self._managed
        logger.info("%s takes %d saved rows, and has %d.", key, rows, len(self._tables[key]))
        grow_table(self._contents, key, self._tables[key], self._optimizers, shares_last)

    def _refuse_shape(self, key: str) -> None:
        saved, here = shape_of(self._contents.weights[key]), shape_of(self._current[key])
        reason = _SHAPES
        if key in self._tables and saved and here and len(saved) == len(here):
            reason = _WIDTHS if saved[1:] != here[1:] else _SHRUNK if saved > here else _SHAPES
        self._left_out[reason].append(f"{key} (saved {saved}, here {here})")
        self._drop(key)

    def _fit_entry(self, key: str, has_hook: bool) -> None:
        shape = shape_of(self._contents.weights[key]) or ()
        # What is offered is read whole, which a table that was removed must not be.
        is_offered = has_hook and math.prod(shape) <= store.SMALL_ELEMENTS
        if key not in self._current:
            if not is_offered:
                self._left_out[_UNEXPECTED].append(key)
                self._drop(key)
        elif self._fits(key):
            return
        elif self._has_grown(key):
            self._grow(key)
        elif is_offered and not isinstance(self._current[key], TableParameter):
            self._offered.append(key)
            self._contents.trained.pop(key, None)  # which no hook would resize
        else:
            self._refuse_shape(key)

    def _fit_mappings(self, mappings: dict[str, mch.MappingKeys]) -> None:
        for table, mapping in mappings.items():
            self._fit_managed(table, mapping)
        # A table that is left out must not come in by another of its keys.
        kept = {id(self._tables.get(key)) for key in mappings if key in self._contents.weights}
        for key in self._managed:
            if id(self._tables[key]) not in kept:
                self._drop(key)

    def _fit_managed(self, table: str, mapping: mch.MappingKeys) -> None:
        """The rows mean nothing without the ids that they belong to, nor the ids without them."""
        weights = self._contents.weights
        saved, here = (
            {key for key in keys if key.startswith(mapping.prefix)}
            for keys in (weights, self._current)
        )
        if table in weights and saved == here:
            if all(map(self._fits, (table, *here))):
                return
            by_row = {key for key in here if not self._fits(key)}
            shapes = {shape_of(weights[key]) for key in by_row}
            if self._has_grown(table) and shapes == {tuple(weights[table].shape[:1])}:
                self._grow(table)
                weights |= mch.grown_state(mapping, weights, self._current)
                return
        if table in weights and not self._fits(table) and not self._has_grown(table):
            self._refuse_shape(table)
        self._left_out[_PAIRS].append(table)
        for key in (table, *saved, *here):
            self._drop(key)
        if hidden := self._contents.hidden.get(mapping.collisions):
            self._contents.hidden[mapping.collisions] = {
                key: x for key, x in hidden.items() if key.rpartition(".")[0] != mapping.table
            }

    def _fit_optimizers(self) -> None:
        contents, optimizers = self._contents, self._optimizers
        self._misfits = {one.name: one.reason for one in optimizer_misfits(contents, optimizers)}
        for name in self._misfits:
            del contents.trained[name]
        if optimizers.warmups and len(optimizers.warmups) != len(contents.warmups):
            self._left_out[_WARMUPS].append(str(len(contents.warmups)))
            contents.warmups = []

    def faults(self) -> list[str]:
        """What is not loaded keeps its values, and so must have some."""
        blank = [
            key
            for key, here in self._current.items()
            if isinstance(here, torch.Tensor) and here.is_meta and not is_lazy(here)
            if key not in self._contents.weights or key in self._offered
        ]
        advice = "Call to_empty(device='cpu') and initialise them first."
        return [f"It has nothing for {some(blank)} on the meta device. {advice}"] if blank else []

    def withdraw_offers(self) -> list[str]:
        """Give up the entries of other shapes, which the hooks did not take. Returns their keys."""
        keys, self._offered = self._offered, []
        for key in keys:
            self._refuse_shape(key)
        return keys

    def note_names(self, missing: Collection[str], unexpected: Collection[str]) -> None:
        """Take what `load_state_dict` has found. Only then is it known what hooks have loaded."""
        self._left_out[_MISSING] += [key for key in missing if key not in self._explained]
        self._left_out[_UNEXPECTED] += unexpected
        settled = {*self._contents.trained, *self._explained, *missing}
        self._left_out[_STATE] += [
            f"{name} ({self._misfits.get(name, 'none that fits was saved')})"
            for name in self._optimizers.holders
            if name not in settled
        ]

    def notes(self) -> list[str]:
        return [text.format(", ".join(names)) for text, names in self._left_out.items() if names]
