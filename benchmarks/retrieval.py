"""Compares `tpurec.top_k` with FAISS's exact index: 256 queries over 2M rows of width 64.

It needs faiss-cpu. Then it compares compiled steps on an `nn.Embedding` of two sizes.
"""

import faiss
import jax
import numpy as np
import torch
from turns import milliseconds, print_header, print_row, take_turns

import tpurec

QUERIES, ROWS, WIDTH = 256, 2_000_000, 64


def compare_top_k() -> None:
    items = tpurec.shard(torch.nn.Embedding(ROWS, WIDTH).requires_grad_(False)).eval()
    index = faiss.IndexFlatIP(WIDTH)
    index.add(items.weight.numpy())
    print_header("k", "Ours", "FAISS", "Speed-up", "Scratch, of the table")
    for k in (10, 100):
        contenders = {
            "ours": lambda queries, k=k: tpurec.top_k(queries, items.weight, k)[0].numpy(),
            "FAISS": lambda queries, k=k: index.search(queries.numpy(), k)[0],
        }
        queries = torch.randn(QUERIES, WIDTH)
        np.testing.assert_allclose(*(own(queries) for own in contenders.values()), rtol=1e-4)
        ours, theirs = take_turns(contenders, lambda _: torch.randn(QUERIES, WIDTH), 5).values()
        step = tpurec.compile(items, loss_fn=lambda m, x, k=k: tpurec.top_k(x, m.weight, k))
        scratch = step.lower(queries).compile().memory_analysis().temp_size_in_bytes
        share = jax.device_count() * scratch / items.weight.nbytes
        print_row(
            k, milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}x", f"{share:.1%}"
        )


def compare_sizes() -> None:
    def step_of(rows: int):
        table = torch.nn.Embedding(rows, 16, sparse=True, device="meta")
        tpurec.shard(table)
        optimizer = torch.optim.Adagrad(table.parameters())
        step = tpurec.compile(table, optimizer, loss_fn=lambda m, ids: m(ids).square().mean())
        return lambda shares: step((shares * rows).long())

    steps = {f"{rows:,}": step_of(rows) for rows in (100_000, 10_000_000)}
    seconds = take_turns(steps, lambda _: torch.rand(2048, dtype=torch.float64), 200)
    print_header("Rows", "Step of 2,048 ids", "Relative")
    for name, own in seconds.items():
        print_row(name, milliseconds(own), f"{own / seconds['100,000']:.2f}x")


if __name__ == "__main__":
    compare_top_k()
    compare_sizes()
