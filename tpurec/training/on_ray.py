"""Runs a job on Ray Train, which replaces lost workers. The job then resumes from its folder."""

import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.processes import Notice
from tpurec.training.job import run_job
from tpurec.training.run_folder.folder import RunFolder
from tpurec.training.settings import JobSettings

if TYPE_CHECKING:
    from ray.train.v2.api.config import RunConfig, ScalingConfig

_Item = TypeVar("_Item")

_FINAL = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    NotImplementedError,
    FileExistsError,
    FileNotFoundError,
)
"""Errors that another attempt would only repeat."""

_POLL_SECONDS = 1


def train_on_ray(
    job: JobSettings | Callable[[], object],
    scaling_config: "ScalingConfig",
    run_config: "RunConfig | None" = None,
) -> Any:
    """Run `job` in each of Ray's workers, joined as by `tpurec.init()`. Returns worker 0's result.

    It needs a Ray cluster. For an example that starts one, see examples/ray_job.py.

    Args:
        job: the settings of `tpurec train`, with an `out` that all workers reach. Or your own
            function, which must itself load its last checkpoint.
        scaling_config: Ray's `ScalingConfig`, with one worker for each host.
        run_config: Ray's `RunConfig`. By default, the job is restarted up to three times.
    """
    try:
        import ray
        from ray.train.v2.api.config import FailureConfig, RunConfig
        from ray.train.v2.jax import JaxTrainer
    except ImportError as error:
        raise ImportError(f"Install tpurec with its [ray] extra ({error}).") from None
    if isinstance(job, JobSettings) and not job.out:
        raise ValueError("A job on Ray needs `out`, the folder that it restarts from.")
    ledger: Any = ray.remote(num_cpus=0)(_Ledger).remote()
    try:
        JaxTrainer(
            lambda: _work(job, ledger),
            scaling_config=scaling_config,
            run_config=run_config or RunConfig(failure_config=FailureConfig(max_failures=3)),
        ).fit()
        outcome = ray.get(ledger.read.remote())["outcome"]
    finally:
        ray.kill(ledger)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class _Ledger:
    """A Ray actor with what outlives an attempt.

    `owns_folder` is true once no other job's run can be in `out`.
    """

    def __init__(self) -> None:
        self.owns_folder, self.outcome = False, None

    def read(self) -> dict[str, object]:
        return vars(self)

    def write(self, **fields: object) -> None:
        vars(self).update(fields)


def _work(job: JobSettings | Callable[[], object], ledger: Any) -> None:
    import ray

    def note(**fields: object) -> None:
        if not processes.rank():
            ray.get(ledger.write.remote(**fields))

    _join_workers()
    if isinstance(job, JobSettings):
        is_restart = processes.from_first("restart", ray.get(ledger.read.remote())["owns_folder"])
        settings = replace(job, resume=True, overwrite=False) if is_restart else job
        job = functools.partial(_run_job, settings, functools.partial(note, owns_folder=True))
    try:
        with processes.together("finish the job"):
            outcome = job()
    except _FINAL as error:
        outcome = error
    note(outcome=outcome)


def _run_job(settings: JobSettings, claim_folder: Callable[[], None]) -> dict[str, object]:
    def track(items: Iterable[_Item], total: int, description: str) -> Iterable[_Item]:
        claim_folder()  # by now, `overwrite` has done its work
        return _saving_on_preemption(items) if description == "Training" else items

    if not RunFolder(settings.out or "").has_run():
        claim_folder()
    return run_job(settings, track)


def _saving_on_preemption(steps: Iterable[_Item]) -> Iterator[_Item]:
    """Ray's advice is to save and go on; once the node is gone, it starts the job again.

    Asking is a barrier, so process 0's clock says when all do it.
    """
    import ray.train

    asked_at, known = time.monotonic(), None
    for step in steps:
        yield step
        if processes.has_heard(Notice.POLL):
            info = ray.train.get_preemption_info()
            if info is not None and info != known:
                known = info
                processes.announce(Notice.SAVE)
        if not processes.rank() and time.monotonic() > asked_at + _POLL_SECONDS:
            asked_at = time.monotonic()
            processes.announce(Notice.POLL)


def _join_workers() -> None:
    import ray
    import torch.distributed as dist
    from ray.train import get_context
    from ray.train.collective import broadcast_from_rank_zero

    from tpurec.cluster import TIMEOUT, init, network

    rank, count = get_context().get_world_rank(), get_context().get_world_size()
    store: Any = None
    if not rank:
        listener = network.listen(ray.util.get_node_ip_address(), int(os.getenv("MASTER_PORT", 0)))
        store = network.serve_store(listener, TIMEOUT)
    address, port = broadcast_from_rank_zero(None if rank else (store.host, store.port))
    os.environ["MASTER_ADDR"] = address
    with network.explaining_a_wait(rank, count, f"{address}:{port}"):
        store = dist.TCPStore(address, port, timeout=TIMEOUT) if rank else store
        network.start_gloo(store, rank, count, address, TIMEOUT)
    init()
