"""The program that `test_processes.py` starts twice. It reads and writes in the given folder."""

import contextlib
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from checkpointed import Ranker, files_limited_to
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from twins import bags, fuse, numbered, plan_as, table

import tpurec
from tpurec.checkpoints import DamagedCheckpoint, saving
from tpurec.checkpoints.loading import load_moved
from tpurec.checkpoints.resizing import MovedRows
from tpurec.embeddings import store
from tpurec.embeddings.runtime import processes

CONFIGS = [table("t", 70, 8), table("u", 11, 8, "g"), table("v", 33, 8, "h")]


def sharded_model(shardings, configs=CONFIGS):
    model = Ranker(configs)
    tpurec.shard(model, plan_as(model, shardings))
    fuse(torchrec.optim.RowWiseAdagrad, model.tables)
    return model


def save_with_torchrec(folder):
    """A step of TorchRec's own sharded model, with FBGEMM's optimizer."""
    model = Ranker(CONFIGS)
    fuse(torchrec.optim.RowWiseAdagrad, model.tables, lr=0.1)
    places = {
        "t": sharding_plan.table_wise(0),
        "u": sharding_plan.table_wise(1),
        "v": sharding_plan.column_wise([0, 1]),
    }
    plan = sharding_plan.construct_module_sharding_plan(model.tables, places, device_type="cpu")
    model = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"tables": plan})
    )
    model(bags(f=[[1, 69]], g=[[processes.rank()]], h=[[32]])).backward()
    state = {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}
    dcp.save(state, checkpoint_id=folder)


def main(folder):
    jax.config.update("jax_disable_most_optimizations", True)
    tpurec.init()
    is_second = processes.rank() == 1
    save_with_torchrec(folder / "torchrec")

    small = sharded_model("row_wise")
    tpurec.load(folder / "from_one", small)
    tpurec.save(folder / "small", small, extra={"rank": processes.rank()})
    tpurec.save_pretrained(small, folder / "export")

    store.SMALL_ELEMENTS, store._BLOCK_ELEMENTS = 0, 64
    model = sharded_model(["row_wise", "table_wise", "data_parallel"])
    tpurec.load(folder / "from_one", model)
    written, add = [], saving.Writer.add
    saving.Writer.add = lambda *args: (written.append((args[1].folder.name, args[3])), add(*args))
    pending = tpurec.save(folder / "large", model, wait=False)
    while not (folder / "large").exists():  # it takes its place with no call to `wait`
        pending._thread.join(0.01)
    pending.wait()
    print(sum(len(rows) for name, rows in written if name.endswith("t.weight")))

    longer = [table("t", 99, 8, init_fn=numbered), *CONFIGS[1:]]
    grown, moved = (sharded_model(["table_wise", "row_wise"], longer) for _ in range(2))
    tpurec.load(folder / "from_one", grown, strict=False)
    tpurec.save(folder / "grown", grown)
    sources = np.arange(99) % 2 * np.arange(99) // 2
    moves = {"tables.embedding_bags.t.weight": MovedRows(sources, np.arange(99) % 2 == 0)}
    load_moved(folder / "from_one", moved, None, moves)
    tpurec.save(folder / "moved", moved)

    disk = files_limited_to(10) if is_second else contextlib.nullcontext()
    with pytest.raises(OSError, match="Cannot save to"), disk:
        tpurec.save(folder / "large", model)
    with pytest.raises(DamagedCheckpoint, match=r"t\.weight/c/1/0"):
        tpurec.load(folder / "damaged", model)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
