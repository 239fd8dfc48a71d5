"""What the processes settle before a step: errors, the end of their data, the route and sizes.

Where their shares are equal, each host prepares its own, and one exchange settles all.
Otherwise, and for a tower that reads the batch on the host, the whole batch is gathered on every
host. Both routes run the same program.

That exchange is the last thing before the launch. Whatever one process alone has changed until
then is an error in all, or sends all down the longer route, and leaves none waiting.
"""

import logging
import warnings
import zlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

from tpurec.dense.padding.sizes import varies
from tpurec.dense.replicas import copy_from_first_process
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.messages import sendable
from tpurec.modules.managed_collision.collection import our_collisions
from tpurec.step.arguments import Arguments
from tpurec.step.call.prepared import PreparedBatch
from tpurec.step.call.shares import Rows, Share, gather_batch
from tpurec.step.capture.signatures import Signature
from tpurec.step.capture.tower import Tower
from tpurec.step.capture.towers import Towers

_log = logging.getLogger("tpurec")


@sendable
class Readiness(NamedTuple):
    """What one process would do with a batch. `settings` is None unless it needs no exchange."""

    trainees: int
    settings: int | None


@sendable
class _Offer(NamedTuple):
    """What one process tells the others before a step.

    `route` is equal in processes that have prepared the same step, and None in one that has not.
    `sizes` are those of the buffers that its ids have been packed into.
    """

    is_training: bool
    structure: int | None
    route: Hashable = None
    sizes: object = None
    readiness: Readiness | None = None


class Agreement:
    """The exchanges that one compiled step makes on the host.

    Args:
        prepare: makes a whole batch ready, capturing the model if it is told that it may.
    """

    def __init__(
        self, towers: Towers, rows: Rows, prepare: Callable[..., PreparedBatch | None]
    ) -> None:
        self._towers, self._rows, self._prepare = towers, rows, prepare
        self._shared_state: Hashable = None
        self._announced: set[int] = set()
        self.gathers_early = False
        """Whether the last step needed the whole batch. It is the same in all processes."""

    def prepare_share(self, arguments: Arguments) -> PreparedBatch | None:
        """From this process's share alone, which serves if all have one like it."""
        share = self._rows.share_of(arguments)
        if share is None:
            return None
        own = Signature.of(arguments)
        shapes = tuple(map(share.global_shape, range(len(own.shapes)), own.shapes))
        distinct = arguments.structure, tuple(range(len(shapes)))
        tower = self._towers.find_for_share(Signature(own.dtypes, distinct, shapes))
        if tower is None:
            return None
        try:
            batch = PreparedBatch(tower, tower.prelude.host(arguments.leaves), share.among_equals())
        except OverflowError:  # all must see the number, to choose another tower
            return None
        return batch if share.divides_among(batch.mesh.size // processes.count()) else None

    def gather_early(self, arguments: Arguments | None) -> PreparedBatch | None:
        """While the step before runs. All call it, and one without a share to give passes None."""
        structure = arguments and _digest_of(arguments)
        structures = processes.gather("gather a batch early", structure)
        if None in structures or len(set(structures)) > 1:
            return None
        whole, rows = gather_batch(arguments, self._rows, with_structure=False)
        return self._prepare(whole, rows, may_capture=False)

    def agree(
        self,
        arguments: Arguments | None,
        own: PreparedBatch | None,
        is_training: bool,
        readiness: Callable[[PreparedBatch], Readiness | None],
    ) -> tuple[PreparedBatch, bool] | None:
        """The batch, and whether all can launch it with no more exchanges. None if none has one.

        Args:
            own: what this process has prepared by itself.
            readiness: gives None for a share that will not do.
        """
        offer = _Offer(is_training, None)
        with processes.before_exchange():
            if arguments is not None:
                offer = offer._replace(structure=_digest_of(arguments))
            if own is not None and own.rows and (ready := readiness(own)):
                route = own.tower.digest, own.rows.total, own.rows.is_share, own.rows.digest
                offer = offer._replace(route=route, sizes=own.pack_alone(), readiness=ready)
        offers = processes.gather("take a step", offer)
        processes.refuse_unequal([o.is_training for o in offers], "whether they train or evaluate")
        structures = [one.structure for one in offers if one.structure is not None]
        processes.refuse_unequal(
            structures, "their arguments' nesting, or a Python value among them"
        )
        if not structures:
            return None
        if own is None or offer.route is None or any(one.route != offer.route for one in offers):
            return self._gathered(arguments, len(structures) < len(offers)), False
        if not (has_same_sizes := all(one.sizes == offer.sizes for one in offers)):
            own.unpack()  # a buffer has grown somewhere
        is_ready = offer.readiness is not None and offer.readiness.settings is not None
        return own, is_ready and has_same_sizes and all(one == offer for one in offers)

    def _gathered(self, arguments: Arguments | None, one_has_ended: bool) -> PreparedBatch:
        whole, rows = gather_batch(arguments, self._rows, with_structure=one_has_ended)
        for collisions in our_collisions(self._towers.model):
            collisions.agree()
        state = self._towers.state()
        identity = tuple(map(id, state.values()))
        if any(processes.gather("compare dense weights", identity != self._shared_state)):
            copy_from_first_process(state.values())
            self._shared_state = identity
        with processes.before_exchange():
            batch = self._prepare(whole, rows, may_capture=True)
        assert batch is not None
        processes.check_equal("run a model", batch.tower.digest, "what their models compute")
        if batch.tower.digest not in self._announced:
            self._announced.add(batch.tower.digest)
            _announce(batch.tower, rows.total)
        return batch


def _digest_of(arguments: Arguments) -> int:
    Share.check(arguments)
    return zlib.crc32(repr((arguments.structure, *map(type, arguments.leaves))).encode())


def _announce(tower: Tower, samples: int) -> None:
    if tower.reads_samples:
        _log.info("The model reads its batch on the host, so every host gathers all of it.")
    for position, like in enumerate(tower.result_likes):
        is_jagged = any(map(varies, tower.varying_results.get(position, ())[:1]))
        is_jagged |= position in tower.trace.result_features
        if is_jagged or (like.dim() and 1 < samples < len(like) and not len(like) % samples):
            warnings.warn(
                f"Result {position} of the step does not have one row for each sample, so every "
                "process gets that of the whole batch. For its own rows, put the batch first.",
                stacklevel=2,
            )
