"""Runs four public TorchRec scripts under torchrun, as they are and with their imports changed.

    python benchmarks/public_scripts.py TORCHREC_CHECKOUT DLRM_CHECKOUT [NAME...]

The scripts need click, faiss-cpu, pandas and pyre-extensions. Both runs start from the same weights
and draw the same data. The losses compared are means over the two processes.
"""

import ast
import json
import os
import random
import runpy
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

MOVED = {"DistributedModelParallel", "TrainPipelineSparseDist", "EmbeddingShardingPlanner"}

DLRM_FLAGS = """--num_embeddings 1000 --embedding_dim 16 --dense_arch_layer_sizes 32,16
--over_arch_layer_sizes 32,1 --adagrad --learning_rate 0.02 --eps 0.001 --epochs 2
--limit_train_batches 20 --limit_val_batches 2 --limit_test_batches 2 --print_sharding_plan
--validation_freq_within_epoch 10 --lr_warmup_steps 5 --lr_decay_start 20 --lr_decay_steps 30"""
BERT_FLAGS = "--dataset_name random --num_epochs 10 --emb_dim 16 --max_len 10 --nhead 2"
SMALL = {"num_embeddings": 1024, "embedding_dim": 16, "num_iterations": 40}

# The checkout, the script in it, and its flags or the arguments of its `train`.
SCRIPTS = {
    "dlrm": (1, "torchrec_dlrm/dlrm_main.py", DLRM_FLAGS),
    "golden_training": (
        0,
        "examples/golden_training/train_dlrm.py",
        SMALL | {"learning_rate": 0.01},
    ),
    "retrieval": (
        0,
        "examples/retrieval/two_tower_train.py",
        SMALL | {"num_centroids": 8, "layer_sizes": [32, 16]},
    ),
    "bert4rec": (0, "examples/bert4rec/bert4rec_main.py", BERT_FLAGS),
}


def with_our_imports(source):
    """The source with `MOVED` imported from tpurec, and how many names that is."""
    lines, moved = source.splitlines(), 0
    for node in reversed(ast.parse(source).body):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torchrec"):
            ours = [name for name in node.names if name.name in MOVED]
            rest = [name for name in node.names if name.name not in MOVED]
            if ours:
                imports = [
                    (module, x) for module, x in (("tpurec", ours), (node.module, rest)) if x
                ]
                new = [ast.unparse(ast.ImportFrom(*one, 0)) for one in imports]
                lines[node.lineno - 1 : node.end_lineno] = new
                moved += len(ours)
    return "\n".join(lines), moved


def in_each_process(name, script, result):
    import numpy as np
    import torch
    import torch.distributed as dist

    def seed():
        random.seed(0), np.random.seed(0)  # bert4rec's processes each make the whole data
        torch.manual_seed(int(os.environ["RANK"]))

    def after(owner, method, callback):
        inner = getattr(owner, method)

        def wrapped(self, *args, **kwargs):
            result = inner(self, *args, **kwargs)
            callback(self, result)
            return result

        setattr(owner, method, wrapped)

    @torch.no_grad()
    def set_weights(model, _):
        for key, tensor in model.state_dict().items():
            if len(tensor.shape) and tensor.dtype.is_floating_point:
                generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
                values = torch.randn(tuple(tensor.shape), generator=generator) / 8
                if not hasattr(tensor, "local_shards"):
                    tensor.copy_(values)
                for shard in getattr(tensor, "local_shards", list)():
                    corner = zip(shard.metadata.shard_offsets, shard.tensor.shape, strict=True)
                    shard.tensor.copy_(values[tuple(slice(at, at + size) for at, size in corner)])
        seed()

    if name == "retrieval":  # one of its annotations names a class that faiss-cpu lacks
        import faiss

        faiss.GpuIndexIVFPQ = faiss.IndexIVFPQ
    seed()
    losses, arguments = [], SCRIPTS[name][2]
    names = runpy.run_path(script)
    after(names.get("DMP") or names["DistributedModelParallel"], "__init__", set_weights)
    if pipeline := names.get("TrainPipelineSparseDist"):
        after(pipeline, "progress", lambda _, output: losses.append(output[0].item()))
    else:
        after(torch.Tensor, "backward", lambda loss, _: losses.append(loss.item()))
    names["main"](arguments.split()) if isinstance(arguments, str) else names["train"](**arguments)
    total = torch.tensor(losses, dtype=torch.float64)
    dist.all_reduce(total)
    if not dist.get_rank():
        Path(result).write_text(json.dumps((total / dist.get_world_size()).tolist()))


def run(name, source, home):
    """The losses, or the first error that the script printed."""
    with tempfile.TemporaryDirectory() as folder:
        script, result = Path(folder, "script.py"), Path(folder, "losses.json")
        script.write_text(source)
        torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
        command = [
            sys.executable,
            *torchrun.split(),
            Path(__file__).resolve(),
            name,
            script,
            result,
        ]
        paths = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if not done.returncode:
            return json.loads(result.read_text())
        return next((x for x in done.stderr.splitlines() if "Error: " in x), done.stderr[-2000:])


def main(torchrec, dlrm, *names):
    for name in names or SCRIPTS:
        checkout, path, _ = SCRIPTS[name]
        script = Path((torchrec, dlrm)[checkout], path).resolve()
        changed, moved = with_our_imports(script.read_text())
        ours, theirs = (run(name, text, script.parent) for text in (changed, script.read_text()))
        if isinstance(ours, str):
            sys.exit(f"{name} fails with tpurec:\n{ours}")
        print(
            f"{name}: {moved} imports changed; {len(ours)} losses, {ours[0]:.4f} to {ours[-1]:.4f}"
        )
        if isinstance(theirs, str):
            print(f"  The original fails here:\n{theirs}", flush=True)
        else:
            worst = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
            print(f"  Largest difference from the original's: {worst:.1e}", flush=True)


if __name__ == "__main__":
    in_each_process(*sys.argv[1:]) if "RANK" in os.environ else main(*sys.argv[1:])
