"""One run of a model on tensors without values, which leaves a graph and its guards."""

import contextlib
import functools
import traceback
import warnings
from collections.abc import Callable, Iterable
from operator import methodcaller
from types import FrameType
from typing import Any, NamedTuple

import torch
import torchrec
from torch import nn
from torch.fx import Node
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.mc_modules import ManagedCollisionCollection, ManagedCollisionModule
from torchrec.modules.regroup import KTRegroupAsDict

from tpurec.compat import tracing
from tpurec.compat.interrupts import uninterrupted
from tpurec.compat.jagged import regroup, regroup_in_torch
from tpurec.compat.parameters import pass_for_parameter, weight_holders
from tpurec.compat.patching import replaced, replaced_in_thread
from tpurec.compat.symbols import SYMBOLIC, first_expression
from tpurec.dense.capture import Observers, as_refusal, capture
from tpurec.dense.graph import gradient_sources, live_nodes
from tpurec.dense.lowerings.registry import source_line
from tpurec.dense.markers import external, node_of
from tpurec.dense.padding.sizes import detach_numbers
from tpurec.modules.collection import Collection
from tpurec.modules.embeddings import TableGroup
from tpurec.modules.managed_collision.collection import ManagedCollisions
from tpurec.modules.sharding.discovery import our_collections
from tpurec.step.arguments import Leaf, Structure, first_places, flatten, unflatten
from tpurec.step.capture.builtins import Builtins
from tpurec.step.capture.edits import Edit, contents, find_edits
from tpurec.step.capture.escapes import Escapes
from tpurec.step.capture.features import Features
from tpurec.step.capture.following import Follower
from tpurec.step.capture.guards import Guard, Members
from tpurec.step.capture.host import HostFn
from tpurec.step.capture.prelude import Prelude
from tpurec.step.capture.python_values import is_library
from tpurec.step.capture.remaps import RemapSite, capture_remap, refuse_open_slots
from tpurec.step.capture.repeats import compute_before_spreading
from tpurec.step.capture.signatures import Varying
from tpurec.step.capture.sites import Site, possible_sites
from tpurec.step.capture.snapshot import Snapshot, tied_names
from tpurec.step.capture.table_reads import ReadsSite, TableReads

_UNSHARDED = (
    torchrec.EmbeddingBagCollection,
    torchrec.EmbeddingCollection,
    ManagedCollisionCollection,
)


class SiteRows(NamedTuple):
    """An external value that is a site's result: all of it, or one feature's."""

    site: int
    read: int | None = None


class Trace:
    """A model's dense part, as torch's tracing gives it.

    The inputs of `module` are `state`, the tensor arguments and an anchor, in that order. Its
    outputs are the result's tensors, those in `kept`, and the next values of the buffers in
    `written`.

    Args:
        grad_mode: what `torch.is_grad_enabled()` gives to the model.
    """

    def __init__(
        self,
        forward: nn.Module,
        state: dict[str, torch.Tensor],
        structure: Structure,
        leaves: list[Leaf],
        prelude: Prelude,
        varying: Varying,
        grad_mode: bool = True,
    ) -> None:
        self.state, self.prelude = state, prelude
        self.sites: list[Site | ReadsSite] = []
        self._reads, self._varying = TableReads(prelude, our_collections(forward).values()), varying
        self.bag_arguments, self.searched = self._reads.bag_arguments, self._reads.searched
        self.remap_sites: list[RemapSite] = []
        self.rows: dict[str, SiteRows] = {}
        self.result_structure: Structure = ""
        self.result_features: dict[int, HostFn] = {}
        """The results that are `KeyedJaggedTensor`s or sizes, by position. The host makes them."""
        self.edits: list[Edit] = []
        self.written: list[torch.Tensor] = []
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._is_grad_enabled, self._grad_mode = torch.is_grad_enabled(), grad_mode
        snapshot, self._builtins = Snapshot(forward), Builtins()
        self._follower, self._escapes = Follower(forward, state, snapshot), Escapes()
        try:
            self._capture(forward, snapshot, structure, leaves)
            self._guard_tables(forward)
            self.reads_grad_mode = self._follower.reads_grad_mode
            if self.reads_grad_mode:
                mode = self._is_grad_enabled
                self._follower.add(Guard("torch.is_grad_enabled()", torch.is_grad_enabled, mode))
            self.guards = self._follower.guards()
        except BaseException as error:
            snapshot.remove_traced_tensors()
            frames = traceback.walk_tb(error.__traceback__)
            stack = [(frame.f_code.co_filename, line) for frame, line in frames]
            refusal = as_refusal(error, stack) if isinstance(error, Exception) else None
            if refusal is None or refusal is error:
                raise
            raise refusal from error
        finally:
            del self._follower, self._escapes, self._builtins

    @uninterrupted(gives_way=True)
    def _capture(
        self, forward: nn.Module, snapshot: Snapshot, structure: Structure, leaves: list[Leaf]
    ) -> None:
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        examples = [*self.state.values(), *tensors, torch.empty(0)]
        observers = Observers(
            self._observe if self.prelude.treatment.items is not None else self._follower.observe,
            self._requires_grad,
            self._escapes.note,
            self.prelude.feature_parts.values(),
            self._stand_ins,
            self._reads.rewrite,
        )
        run = functools.partial(self._run, forward, structure, leaves)
        try:
            with (
                snapshot.unchanged(),
                self._replacing_modules(forward),
                self.prelude.with_symbolic_numbers(),
            ):
                self.module = capture(run, examples, self.prelude.rewrites(), observers)
        finally:
            self._builtins.stop()
            self._follower.stop()
            self.prelude.drop_tensors()
            self._stand_ins.clear()
            self._escapes.fill_constants(self.prelude.root)
        if self._builtins.why_plain:
            raise TypeError(self._builtins.why_plain)
        self.counts = self.prelude.end()
        detach_numbers(self.module.graph)
        compute_before_spreading(self.module.graph)
        self.kept, self.has_result = self._escapes.the_rest(), bool(self.num_results)
        if self.kept:
            self._return_kept()
        self._add_read_sites()

    def _observe(self, frame: FrameType, event: str, argument: object) -> None:
        self._follower.observe(frame, event, argument)
        self._builtins.observe(frame, event, argument)

    def _add_read_sites(self) -> None:
        results: Any = self.module.graph.output_node().args[0]
        live = _external_names(live_nodes(self.module.graph))
        learning = _external_names(gradient_sources(results[0]) if self.has_result else ())
        self.ranked = {name: own for name, own in self._reads.ranked.items() if name in live}
        self.wholes = {name: own for name, own in self._reads.wholes.items() if name in live}
        self.learning_wholes = [name for name in self.wholes if name in learning]
        self.ranks_for_loss = not learning.isdisjoint(self.ranked)
        for site, names in self._reads.sites(live, learning):
            self.rows |= {name: SiteRows(len(self.sites), at) for at, name in enumerate(names)}
            self.sites.append(site)

    def _return_kept(self) -> None:
        warnings.warn(
            f"The model keeps a tensor after it has returned{source_line(self.kept[-1].stack)}, so "
            "the step is captured and compiled anew for each call. Return the tensor, copy it "
            "into a buffer, or remove it from where it is kept before the model returns.",
            stacklevel=2,
        )
        output, count = self.module.graph.output_node(), self.num_results
        nodes: Any = output.args[0]
        output.args = ((*nodes[:count], *(one.node for one in self.kept), *nodes[count:]),)
        self.num_results += len(self.kept)

    def why_spent(self) -> str | None:
        """Why it serves one call only: another would not repeat what the model did in Python."""
        if self.kept:
            return f"the model keeps a tensor{source_line(self.kept[-1].stack)}"
        return guard.explain() if (guard := self.guards.broken()) else None

    def _run(
        self, forward: nn.Module, structure: Structure, leaves: list[Leaf], *given: torch.Tensor
    ) -> list[torch.Tensor]:
        *inputs, anchor = given
        self.prelude.begin(anchor, leaves, list(self.state.values()))
        values = dict(zip(self.state, inputs, strict=False))
        buffers = [name for name, x in self.state.items() if not isinstance(x, nn.Parameter)]
        values |= {name: values[name].clone() for name in buffers}
        for name, stand_in in values.items():
            _dress(stand_in, self.state[name])
            self._stand_ins[id(self.state[name])] = stand_in
        values |= {name: values[first] for name, first in tied_names(forward, self.state).items()}
        first, dense = dict(values), iter(inputs[len(self.state) :])
        stand_ins: list[Any] = [
            next(dense)
            if isinstance(leaf, torch.Tensor)
            else Features.argument(self.prelude, index)
            for index, leaf in enumerate(leaves)
        ]
        for index, dims in self._varying.dims.items():
            stand_ins[index] = self.prelude.argument(index, index in self._varying.bags, dims)
        self._escapes.note(inputs[len(self.state) :], [])
        arguments = unflatten(structure, (stand_ins[at] for at in first_places(leaves)))
        before = list(contents(arguments))
        try:
            with torch.set_grad_enabled(self._grad_mode):
                result = torch.func.functional_call(forward, values, *arguments, tie_weights=False)
        finally:
            self._escapes.find_nodes()
        self.edits, new = find_edits(before)
        results: list[Any] = []
        self.result_structure, self.num_results = flatten((result, new), results), len(results)
        for position, leaf in enumerate(results):
            if isinstance(leaf, KeyedJaggedTensor):
                self.result_features[position] = Features.of(self.prelude, leaf).read
                results[position] = anchor
            elif isinstance(leaf, SYMBOLIC):
                self.result_features[position] = methodcaller("number", first_expression(leaf))
                results[position] = anchor
        for name in buffers:
            if values[name] is not first[name] or tracing.mutations(first[name]):
                _check_same_kind(name, values[name], first[name])
                self.written.append(self.state[name])
                results.append(values[name])
        return results

    def _requires_grad(self, tensor: torch.Tensor, frame: FrameType) -> bool:
        """Libraries ask only to choose a faster way, which has no gradient."""
        if not tracing.is_traced(tensor):
            return tensor.requires_grad
        if is_library(frame.f_globals.get("__name__")):
            return False
        node = node_of(tensor)
        parameters: list[torch.Tensor] = self.parameters_behind(node)
        for site in self.sites_behind(node):
            parameters += self.sites[site].collection.table_parameters().values()
        names = _external_names(gradient_sources(node))
        reads = self._reads.reads | self._reads.wholes
        parameters += (read.weight for name, read in reads.items() if name in names)
        is_leaf = node.op == "placeholder"
        self._follower.reads_grad_mode |= not is_leaf

        def read() -> bool:
            return any(parameter.requires_grad for parameter in parameters)

        self._follower.add(Guard("which parameters are frozen", read, value := read()))
        return value and (is_leaf or self._is_grad_enabled)

    def parameters_behind(self, node: Node) -> list[torch.Tensor]:
        """The dense parameters to which a node passes its gradient."""
        reached = gradient_sources(node)
        inputs = zip(self.prelude.placeholders, self.state.values(), strict=False)
        found = [tensor for source, tensor in inputs if source in reached]
        for site in self.sites_behind(node):
            found += (self.sites[site].position_weights or {}).values()
        return found

    def sites_behind(self, node: Node) -> list[int]:
        names = _external_names(gradient_sources(node))
        return sorted({self.rows[name].site for name in names if name in self.rows})

    def _guard_tables(self, forward: nn.Module) -> None:
        """Lookups and position weights are taken from their modules without asking those."""
        for collection in dict.fromkeys(one.collection for one in self.sites if type(one) is Site):
            for members in weight_holders(getattr(collection, collection.tables_attribute)):
                self._follower.add(Members("a table", members, dict(members)))
        for group in {one.collection for one in self.sites if type(one.collection) is TableGroup}:
            policy = functools.partial(getattr, group, "out_of_range")
            self._follower.add(Guard("out_of_range", policy, policy()))
        weights = {id(x) for site in self.sites for x in (site.position_weights or {}).values()}
        for module in forward.modules() if weights else ():
            if module is not forward and not weights.isdisjoint(map(id, module.parameters())):
                self._follower.hold(module)

    def _replacing_modules(self, model: nn.Module) -> contextlib.ExitStack:
        makers, patches = possible_sites(model), contextlib.ExitStack()

        def replace(owner: object, name: str, method: Callable[..., object], *args: object) -> None:
            patches.enter_context(replaced(owner, **{name: functools.partial(method, *args)}))

        # TorchRec's own read tensors' values.
        patches.enter_context(replaced_in_thread(KeyedJaggedTensor, sync=lambda self: self))
        patches.enter_context(
            replaced_in_thread(KeyedTensor, regroup=staticmethod(regroup_in_torch))
        )

        for module, make in makers.items():
            # A collection's own `forward` may be a subclass's, which must still run.
            name = "look_up" if isinstance(module, Collection) else "forward"
            replace(module, name, self._look_up, make)
        for module in model.modules():
            if type(module) in _UNSHARDED:
                replace(module, "forward", _refuse_unsharded)
            elif type(module) is KTRegroupAsDict:
                replace(module, "forward", regroup, module)
            elif isinstance(module, ManagedCollisions):
                replace(module, "forward", capture_remap, self.prelude, self.remap_sites, module)
            elif isinstance(module, ManagedCollisionModule):
                replace(module, "open_slots", refuse_open_slots)
        return patches

    def _look_up(self, make: Callable[[HostFn], Site], given: object) -> object:
        features, number = Features.of(self.prelude, given), len(self.sites)
        site = make(features.read)
        self.sites.append(site)
        collection: Any = site.collection
        query = site.collection.query

        def rows(size: int, read: int | None = None) -> torch.Tensor:
            name = f"lookup {number}, read {read}"
            self.rows[name] = SiteRows(number, read)
            return external(self.prelude.anchor, name, [size, query.width], torch.float32)

        self.prelude.example(site.read, "looks up ids")  # which checks them
        if collection.pooled:
            size = self.prelude.assume(
                lambda host: host.get(site.read).ids.num_results(query), "the batch size", True
            )
            return collection.wrap_result(rows(size), features, [])
        result = {}
        for index, key in enumerate(collection.output_keys()):
            ids = features[query.features[index].name]
            indices = ids.values() if collection.need_indices() else None
            result[key] = JaggedTensor(rows(ids.values().shape[0], index), indices, ids.lengths())
        return result


def _external_names(nodes: Iterable[Node]) -> set[str]:
    return {str(node.args[1]) for node in nodes if node.target is external}


def _dress(stand_in: torch.Tensor, real: torch.Tensor) -> None:
    """Give it the attributes that the user has set on the real tensor."""
    for name, value in vars(real).items():
        if name != "_device_copy":
            vars(stand_in).setdefault(name, value)
    if isinstance(real, nn.Parameter):
        pass_for_parameter(stand_in)


def _check_same_kind(name: str, new: object, old: torch.Tensor) -> None:
    if not isinstance(new, torch.Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
        raise NotImplementedError(
            f"The model gives its buffer {name} another shape or type, which a compiled step "
            "cannot repeat. Make the buffer as it will be needed, and update it in place."
        )


def _refuse_unsharded(*args: object, **kwargs: object) -> None:
    raise NotImplementedError(
        "The model calls one of TorchRec's own collections. Apply tpurec.shard(model) first."
    )
