"""Kills a job with SIGKILL at random moments, resumes it, and compares it with an unbroken run.

The job saves after every step, so most kills fall in the middle of a save. Linux only.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import reading

from tpurec.training.job import JobSettings, run_job
from tpurec.training.run_folder.folder import RunFolder

METRICS = ("steps", "model_step", "auc", "logloss", "calibration")


def train(settings: JobSettings, under_way: Event) -> None:
    def track(items: Iterable[object], total: int, title: str) -> Iterator[object]:
        for item in items:
            under_way.set()
            yield item

    with contextlib.redirect_stderr(io.StringIO()) as notes:
        run_job(settings, track)
    assert "damaged" not in notes.getvalue(), notes.getvalue()


def finish(settings: JobSettings, kills: int, draw: random.Random) -> tuple[dict[str, Any], int]:
    """The result, and how many kills fell in a save or in the removal of an old checkpoint."""
    context = multiprocessing.get_context("forkserver")
    folder, mid_save = RunFolder(settings.out), 0
    for attempt in range(kills + 1):
        under_way = context.Event()
        process = context.Process(target=train, args=(settings, under_way))
        process.start()
        if attempt < kills:
            assert under_way.wait(600), "The job did not start."
            time.sleep(draw.uniform(0, 3))
            process.kill()
        process.join()
        mid_save += any(folder.checkpoints.glob(".*"))
    assert process.exitcode == 0
    return folder.read_result(), mid_save


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"
    multiprocessing.set_forkserver_preload(["tpurec.training.loop.trainer"])
    with tempfile.TemporaryDirectory() as folder:
        data = reading.write_rows(Path(folder, "rows.tsv"), 200 * options.kills)
        job = JobSettings(epochs=2, batch_size=32, data=(str(data),), out=f"{folder}/whole")
        job = replace(job, warmup_steps=5, decay="cosine", validate_every=7, patience=1000)
        draw = random.Random(options.seed)
        expected, _ = finish(job, 0, draw)
        broken = replace(job, out=f"{folder}/broken", checkpoint_every=1, resume=True)
        found, mid_save = finish(broken, options.kills, draw)
    print(f"{options.kills} kills, {mid_save} of them in the middle of a save")
    for name in METRICS:
        print(f"  {name:<12}{expected[name]!r:>22} unbroken {found[name]!r:>22} resumed")
    assert all(found[name] == expected[name] for name in METRICS)


if __name__ == "__main__":
    main()
