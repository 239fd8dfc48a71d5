"""Times an eviction of dynamic ids in compiled steps, beside TorchRec's own module.

The mapping starts full. Half of a batch's ids are known, and the others are new and come twice.
"""

import copy
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torchrec
from torchrec.modules import mc_modules as mc
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from turns import milliseconds, print_header, print_row

import tpurec

BATCH, WIDTH, INTERVAL, BATCHES_SO_FAR = 4096, 16, 4, 10_000
EVICTIONS, TORCHREC_EVICTIONS = 400, 3
"""Ours are enough to use up every pool of a mapping with 10M rows."""
POLICIES = {
    "LFU": mc.LFU_EvictionPolicy,
    "LRU": mc.LRU_EvictionPolicy,
    "DistanceLFU": mc.DistanceLFU_EvictionPolicy,
}


def full_mapping(rows: int, policy: mc.MCHEvictionPolicy) -> tuple[torch.nn.Module, np.ndarray]:
    random = np.random.default_rng(0)
    mapping = mc.MCHManagedCollisionModule(rows, torch.device("cpu"), policy, INTERVAL)
    known = np.cumsum(random.integers(1, 2**63 // rows, rows - 1))
    columns = {
        "_mch_sorted_raw_ids": known,
        "_mch_remapped_ids_mapping": random.permutation(rows - 1),
        "_mch_counts": random.zipf(2, rows - 1),
        "_mch_last_access_iter": random.integers(1, BATCHES_SO_FAR, rows - 1),
    }
    state = mapping.state_dict()
    state["_current_iter_tensor"][0] = BATCHES_SO_FAR
    for key in columns.keys() & state.keys():
        state[key][:-1] = torch.from_numpy(columns[key])
    return mapping, known


def batches(known: np.ndarray, count: int) -> Iterator[torchrec.KeyedJaggedTensor]:
    random, lengths = np.random.default_rng(1), torch.ones(BATCH, dtype=torch.int32)
    for _ in range(count):
        new = random.integers(2**62, size=BATCH // 4)
        ids = random.permutation(np.concatenate([random.choice(known, BATCH // 2), new, new]))
        yield torchrec.KeyedJaggedTensor(["f"], torch.from_numpy(ids), lengths=lengths)


def timed(step: Callable, known: np.ndarray, evictions: int) -> tuple[float, np.ndarray, list]:
    """The median step that does not evict, what each eviction adds to it, and the first rows."""
    seconds, rows = [], []
    for number, batch in enumerate(batches(known, evictions * INTERVAL)):
        started = time.perf_counter()
        result = step(batch)
        seconds.append(time.perf_counter() - started)
        if number < TORCHREC_EVICTIONS * INTERVAL:
            rows.append(result.tolist())
    by_interval = np.reshape(seconds, (evictions, INTERVAL))
    plain = float(np.median(by_interval[:, :-1]))
    return plain, by_interval[:, -1] - plain, rows


def loss_and_rows(model: torch.nn.Module, batch: torchrec.KeyedJaggedTensor) -> tuple:
    pooled, rows = model(batch)
    return pooled.values().square().mean(), rows.values()


def compare(name: str, policy: mc.MCHEvictionPolicy, rows: int, evictions: int) -> None:
    stock, known = full_mapping(rows, policy)
    configs = [torchrec.EmbeddingBagConfig(rows, WIDTH, name="t", feature_names=["f"])]
    model = ManagedCollisionEmbeddingBagCollection(
        tpurec.EmbeddingBagCollection(configs, device=torch.device("meta")),
        mc.ManagedCollisionCollection({"t": copy.deepcopy(stock)}, configs),
        return_remapped_features=True,
    )
    apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, model.parameters(), {"lr": 0.05})
    step = tpurec.compile(tpurec.shard(model), loss_fn=loss_and_rows)
    plain, ours, our_rows = timed(lambda batch: step(batch)[1], known, evictions)
    _, theirs, their_rows = timed(
        lambda batch: stock(batch.to_dict())["f"].values(), known, TORCHREC_EVICTIONS
    )
    assert our_rows == their_rows
    first, ours = ours[0], ours[1:]
    costs = (ours.mean(), statistics.median(ours), ours.max(), first, statistics.median(theirs))
    print_row(name, f"{rows:,}", milliseconds(plain), *(f"{cost / plain:.1f}" for cost in costs))


if __name__ == "__main__":
    print_header("Policy", "Rows", "Step", "Mean", "Median", "Longest", "First", "TorchRec")
    for title, kind in POLICIES.items():
        for size in (100_000, 1_000_000, 10_000_000):
            compare(title, kind(), size, EVICTIONS)
    compare("DistanceLFU, exponent 0.7", mc.DistanceLFU_EvictionPolicy(0.7), 10_000_000, 6)
