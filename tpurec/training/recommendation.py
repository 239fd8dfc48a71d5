"""Writes a next-item model's best items for each user in some files of events."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tpurec.buckets import as_path
from tpurec.compat.loggers import quiet_torchrec
from tpurec.embeddings.runtime import processes
from tpurec.files import replacing
from tpurec.generative import MAX_BEAMS
from tpurec.training.inputs.files.datasets import check_flags_apply, open_dataset
from tpurec.training.inputs.files.listings import undo_shell_order
from tpurec.training.inputs.files.readings import Reading
from tpurec.training.next_item.catalogue import NO_ITEM, Catalogue
from tpurec.training.next_item.configs import catalogue_of, check_time_unit, is_semantic
from tpurec.training.next_item.data import choose_columns, read_log
from tpurec.training.notes import Track, say, untracked
from tpurec.training.results import CsvCells, as_lines, check_output
from tpurec.training.run_folder.folder import RunFolder
from tpurec.training.settings import NEXT_ITEM, check_precision, check_task

if TYPE_CHECKING:
    from tpurec.training.next_item.retrieval import Retriever

MAX_K = 10_000


def recommend_files(
    directory: str | os.PathLike[str],
    patterns: Sequence[str],
    output: str | os.PathLike[str],
    k: int = 10,
    track: Track = untracked,
    *,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    devices: int | None = None,
    precision: str | None = None,
    separator: str | None = None,
    header: bool | None = None,
    verbatim: bool = False,
) -> int:
    """What `tpurec recommend` does. Returns the number of users.

    `output` appears only once it is whole.

    Several processes call this together, after `tpurec.init()`. The first writes `output`.
    """
    with processes.together("read a run"):
        check_precision(precision)
        if not 1 <= k <= MAX_K:
            raise ValueError(f"-k is {k}; give 1 to {MAX_K:,}.")
        folder, target = RunFolder(directory), as_path(output, "-o")
        if not processes.rank():
            check_output(target, folder.path, patterns)
        config = (run := folder.read_run())["config"]
        check_task(config, NEXT_ITEM, folder.path, "Use tpurec predict.")
        if is_semantic(config) and k > MAX_BEAMS:
            raise ValueError(f"-k is {k}, and a beam search finds at most {MAX_BEAMS:,} items.")
        columns, items = choose_columns(user, item, time, config), catalogue_of(config)
    paths = undo_shell_order(list(map(os.fspath, patterns)))
    data = open_dataset(paths, columns.names, Reading.of(separator, header, run))
    check_flags_apply([data], separator, header)
    say(f"Read {data.describe()}.")
    log, cells = read_log(data, columns, as_listed=True), CsvCells(verbatim)
    check_time_unit(config, log.latest)

    quiet_torchrec()
    from tpurec.dense.precision import commands_precision
    from tpurec.embeddings.runtime.mesh import use_devices_of_each
    from tpurec.training.next_item.retrieval import group_size, in_groups

    unseen = cold = short = 0
    with ExitStack() as stack:
        stack.enter_context(use_devices_of_each(devices))
        stack.enter_context(commands_precision(precision))
        with processes.together("open the output"):
            if file := None if processes.rank() else stack.enter_context(replacing(target)):
                file.write(b"user,rank,item,score\n")
        retriever = _open_retriever(folder, items)
        size = group_size(min(k, len(items)))
        groups = (group for part in log for group in in_groups(part, size))
        for group in track(groups, math.ceil(log.users / size), "Recommending"):
            known = items.encode(group)
            scores, rows = retriever.recommend(known, min(k, len(items)))
            owners, places = np.nonzero(is_found := rows != NO_ITEM)
            unseen += len(group.items) - len(known.items)
            cold += int((known.lengths == 0).sum())
            short += int((is_found.sum(1) < k).sum())
            with processes.together("write recommendations"):
                if file:
                    ids = group.users.take(owners), items.ids.take(rows[is_found])
                    users, found = map(cells.of, ids)
                    numbers = places + 1, scores[is_found]
                    ranks, own = (pa.array(array).cast(pa.string()) for array in numbers)
                    file.write(as_lines([users, ranks, found, own]))
        with processes.together("finish the recommendations"):
            stack.close()
    if unseen:
        doubt = 2 * unseen > log.events - log.repeats
        start = "Warning: ids may be spelled otherwise than in training, since " * doubt
        say(f"{start}{unseen:,} event(s) have an item that the model does not know.")
    if cold:
        say(f"{cold:,} user(s) have no item that it knows, and get the most popular ones.")
    if short:
        say(f"{short:,} user(s) get fewer than {k:,} items, because no more are left.")
    cells.tell("id(s)")
    return log.users


def _open_retriever(folder: RunFolder, items: Catalogue) -> "Retriever":
    from tpurec.training.next_item.retrieval import TableRetriever
    from tpurec.training.runs import open_run

    run = open_run(folder.path)
    if not is_semantic(run.config):
        return TableRetriever(run.model, run.config, items)
    from tpurec.training.semantic.task import BeamRetriever

    return BeamRetriever(run.model, run.config, items)
