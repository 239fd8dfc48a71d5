"""What the processes settle before a step: errors, the end of their data, the route and sizes.

Where their shares are equal, each host prepares its own, and one exchange settles all.
Otherwise, and for a tower that reads the batch on the host, the whole batch is gathered on every
host. Both routes run the same program.
"""

import logging
import warnings
import zlib
from collections.abc import Hashable
from typing import NamedTuple

from tpurec.dense.padding import length_of
from tpurec.dense.replicas import copy_from_first_process
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import make_mesh
from tpurec.embeddings.runtime.messages import sendable
from tpurec.modules.managed_collision.collection import our_collisions
from tpurec.step.request import Request
from tpurec.step.shares import Share, gather_batch
from tpurec.step.tower import Tower
from tpurec.step.towers import Towers

_log = logging.getLogger("tpurec")


@sendable
class _Offer(NamedTuple):
    """What one process tells the others before a step.

    `route` is equal in processes that can each prepare their own share, and else None.
    `sizes` are those of the buffers that the share has been packed into.
    """

    is_training: bool
    last_settings: int
    structure: int | None
    route: Hashable
    sizes: object


class Agreement:
    """The exchanges that one compiled step makes on the host."""

    def __init__(self, towers: Towers) -> None:
        self._towers, self.last_settings = towers, 0
        self._shared_state: Hashable = None
        self._announced: set[int] = set()

    def request(
        self, share: Share | None, may_capture: bool, is_training: bool, needs_all_ids: bool
    ) -> Request | None:
        """Raises `StopIteration` if no process has a share."""
        own, structure, route, sizes = None, None, None, None
        with processes.before_exchange():
            if share is not None:
                share.check()
                structure = zlib.crc32(repr((share.structure, *map(type, share.leaves))).encode())
                own = None if needs_all_ids else self._own_request(share)
                if own is not None:
                    route = own.tower.digest, share.size, *share.digest_of_rest()
                    sizes = own.pack_alone()
        offers = processes.gather(
            "take a step", _Offer(is_training, self.last_settings, structure, route, sizes)
        )
        structures = _check(offers)
        if not structures:
            raise StopIteration
        if own is not None and all(offer.route == route for offer in offers):
            self._towers.keep(own.tower)
            if any(offer.sizes != sizes for offer in offers):  # a buffer has grown somewhere
                own.unpack()
            return own
        return self._gathered_request(share, len(structures) < len(offers), may_capture)

    def _own_request(self, share: Share) -> Request | None:
        request = self._towers.request_for_share(share)
        if request is None:
            return None
        sites = request.tower.sites
        mesh = sites[0].collection.store.mesh if sites else make_mesh()
        return request if share.divides_among(mesh.size // processes.count()) else None

    def _gathered_request(
        self, share: Share | None, one_has_ended: bool, may_capture: bool
    ) -> Request | None:
        batch, rows = gather_batch(share, with_structure=one_has_ended)
        for collisions in our_collisions(self._towers.model):
            collisions.agree()
        state = self._towers.state()
        if may_capture and (identity := tuple(map(id, state.values()))) != self._shared_state:
            copy_from_first_process(state.values())
            self._shared_state = identity
        with processes.before_exchange():
            request = self._towers.request(batch, may_capture, rows)
        digest = request and request.tower.digest
        processes.check_equal("run a model", digest, "what their models compute")
        if request and request.tower.digest not in self._announced:
            self._announced.add(request.tower.digest)
            _announce(request.tower, rows.total)
        return request


def _announce(tower: Tower, samples: int) -> None:
    if tower.prelude.reads_samples:
        _log.info("The model reads its batch on the host, so every host gathers all of it.")
    for position in range(tower.num_results):
        like = tower.result_like(position)
        is_jagged = length_of(like) is not None
        if is_jagged or (like.dim() and 1 < samples < len(like) and not len(like) % samples):
            warnings.warn(
                f"Result {position} of the step does not have one row for each sample, so every "
                "process gets that of the whole batch. For its own rows, put the batch first.",
                stacklevel=6,
            )


def _check(offers: list[_Offer]) -> list[int]:
    """Refuse what must be equal and is not. Returns the structures of the shares that there are."""
    processes.refuse_unequal([o.is_training for o in offers], "whether they train or evaluate")
    processes.refuse_unequal(
        [o.last_settings for o in offers], "their last step's learning rates or other settings"
    )
    structures = [offer.structure for offer in offers if offer.structure is not None]
    processes.refuse_unequal(structures, "their arguments' nesting, or a Python value among them")
    return structures
