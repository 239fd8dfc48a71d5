"""Time and peak memory of saving, loading and exporting, beside torch.distributed.checkpoint.

Each line is measured in a fresh process, after the same work on tiny tables. Memory is the peak
beyond the interpreter, the libraries and the tables themselves. Linux only.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from memory import resident_bytes

WIDTH = 128
PEERS = {"save": "peer's save", "load": "peer's load"}
LOADS = ("load", "load, grown", "load, moved")
"""The last two are into tables with a tenth more rows: at the end, or among the saved ones."""
TASKS = (*PEERS.values(), "save", *LOADS, "save, wait=False", "export", "export, int8")


def measure(task: str, rows: int, size: argparse.Namespace, folder: Path) -> tuple[float, ...]:
    """Seconds until the call returns, seconds in all, and extra bytes."""
    import jax
    import numpy as np
    import torch
    import torch.distributed.checkpoint as dcp
    import torchrec

    import tpurec
    from tpurec.checkpoints.loading import load_moved
    from tpurec.checkpoints.resizing import MovedRows

    if task in LOADS[1:]:
        rows += rows // 10
    if task == "load, moved":
        is_new = np.arange(rows) % 11 == 10
        moved = MovedRows(np.where(is_new, 0, np.cumsum(~is_new) - 1), is_new)
    baseline = resident_bytes("VmRSS")
    names = [f"t{number}" for number in range(size.tables)]
    if task in PEERS.values():
        state = {name: torch.ones(rows, WIDTH) for name in names}
    else:
        configs = [torchrec.EmbeddingBagConfig(rows, WIDTH, n, feature_names=[n]) for n in names]
        model = tpurec.EmbeddingBagCollection(configs)
        if task not in LOADS:
            jax.block_until_ready(model.store.materialize())
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start, pending = time.perf_counter(), None
    if task in PEERS.values():
        (dcp.save if task == "peer's save" else dcp.load)(state, checkpoint_id=folder / "peer")
    elif task == "load, moved":
        load_moved(folder / "ours", model, None, dict.fromkeys(model.state_dict(), moved))
    elif task in LOADS:
        tpurec.load(folder / "ours", model, strict=task == "load")
    elif task.startswith("save"):
        pending = tpurec.save(folder / "ours", model, wait=task == "save")
    else:
        quantize = "int8" if "int8" in task else None
        tpurec.save_pretrained(model, folder / "export", quantize=quantize, overwrite=True)
    returned = time.perf_counter() - start
    if pending:
        pending.wait()
    extra = resident_bytes("VmHWM") - baseline - 4 * size.tables * rows * WIDTH
    return returned, time.perf_counter() - start, extra


def warm_and_measure(task: str, size: argparse.Namespace, folder: Path) -> tuple[float, ...]:
    measure(task, 2, size, folder / "tiny")
    return measure(task, int(size.gib * 2**30) // (4 * WIDTH * size.tables), size, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=8, help="the size of all tables")
    parser.add_argument("--tables", type=int, default=4)
    parser.add_argument("--devices", type=int, default=4, help="on CPU")
    parser.add_argument("--folder", help="where to write; it needs three times --gib")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    size = parser.parse_args()
    os.environ["JAX_NUM_CPU_DEVICES"] = str(size.devices)
    print(f"{size.gib:g} GiB in {size.tables} tables on {size.devices} devices")
    seconds = {}
    with tempfile.TemporaryDirectory(dir=size.folder) as folder:
        for task in size.tasks:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                result = fresh.submit(warm_and_measure, task, size, Path(folder)).result()
            returned, seconds[task], extra = result
            peer = seconds.get(PEERS.get(task))
            print(
                f"  {task:<18}{extra / 2**20:8,.0f} MiB extra  returns in {returned:5.1f} s, ends "
                f"in {seconds[task]:5.1f} s",
                f" {seconds[task] / peer:.2f}x the peer's time" if peer else "",
                flush=True,
            )


if __name__ == "__main__":
    main()
