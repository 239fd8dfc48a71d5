"""Trains Meta's generative recommenders through `tpurec.compile`, and compares with eager PyTorch.

    python benchmarks/sequence_models.py CHECKOUT DATA [NAME...]          # losses, on 2 devices
    python benchmarks/sequence_models.py CHECKOUT DATA [NAME...] --speed  # times, on 1

The models' code is unchanged, and their batches are MovieLens users' histories. The checkout of
meta-recsys/generative-recommenders needs gin-config and pandas.
"""

import argparse
import contextlib
import copy
import io
import logging
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import pandas as pd
import torch
import torchrec
from torchrec.distributed.planner import ParameterConstraints
from turns import print_header, print_row

import tpurec

LONGEST, AHEAD = 200, 11
"""The research models' configuration for MovieLens."""


class Case(NamedTuple):
    """`draw` gives the arguments of `loss_fn` for some users."""

    build: Callable[[], torch.nn.Module]
    loss_fn: Callable[..., torch.Tensor]
    draw: Callable[[list[int]], tuple[Any, ...]]
    optimizer: Callable[[torch.nn.Module], torch.optim.Optimizer]
    batch_size: int


def read_histories(data: Path) -> pd.DataFrame:
    ratings = pd.read_csv(data / "movielens" / "ratings.csv").sort_values(
        "timestamp", kind="stable"
    )
    ratings["movieId"] = ratings["movieId"].factorize()[0] + 1
    ratings["rating"] = ratings["rating"].round().clip(lower=1).astype(int)
    return ratings.groupby("userId").agg(list)


def research_case(kind: str, histories: pd.DataFrame, batch_size: int, negatives: int) -> Case:
    from generative_recommenders.research.modeling.sequential import (
        autoregressive_losses,
        embedding_modules,
        encoder_utils,
        input_features_preprocessors,
        output_postprocessors,
    )
    from generative_recommenders.research.modeling.sequential.losses import sampled_softmax
    from generative_recommenders.research.modeling.similarity_utils import get_similarity_function

    items, width = max(map(max, histories.movieId)), 50

    def build() -> torch.nn.Module:
        table = embedding_modules.LocalEmbeddingModule(items, width)
        inputs = input_features_preprocessors.LearnablePositionalEmbeddingInputFeaturesPreprocessor
        parts = (
            *(LONGEST, AHEAD, table, get_similarity_function("DotProduct", width, width)[0]),
            inputs(LONGEST + AHEAD, width, dropout_rate=0),
            output_postprocessors.L2NormEmbeddingPostprocessor(width),
        )
        options = {
            "activation_checkpoint": False,
            "verbose": False,
            "num_blocks": 2,
            "num_heads": 1,
        }
        if kind == "HSTU":
            encoder = encoder_utils.hstu_encoder(*parts, **options, dqk=width, dv=width)
        else:
            options |= {"ffn_hidden_dim": width, "ffn_dropout_rate": 0}
            encoder = encoder_utils.sasrec_encoder(*parts, **options)
        ids = list(range(1, items + 1))
        sampler = autoregressive_losses.LocalNegativesSampler(
            items, table._item_emb, ids, True, 1e-6
        )
        loss = sampled_softmax.SampledSoftmaxLoss(negatives, 0.05, encoder)
        return torch.nn.ModuleDict({"encoder": encoder, "sampler": sampler, "loss": loss})

    def loss_fn(model: Any, lengths: Any, ids: Any, times: Any) -> torch.Tensor:
        rows = model.encoder.get_item_embeddings(ids)
        outputs = model.encoder(lengths, ids, rows, {"timestamps": times})
        targets = ids[:, 1:], rows[:, 1:], (ids[:, 1:] != 0).float()
        return model.loss(lengths, outputs[:, :-1], *targets, model.sampler)[0]

    def draw(users: list[int]) -> tuple[torch.Tensor, ...]:
        def padded(column: str) -> torch.Tensor:
            latest = (own[-LONGEST - 1 :] for own in histories[column].iloc[users])
            return torch.tensor([own + [0] * (LONGEST + AHEAD - len(own)) for own in latest])

        ids = padded("movieId")
        return (ids != 0).sum(1) - 1, ids, padded("timestamp")

    def optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.98), weight_decay=0)

    return Case(build, loss_fn, draw, optimizer, batch_size)


def ranker_case(
    histories: pd.DataFrame, batch_size: int, width: int, layers: int, longest: int
) -> Case:
    """DLRM-v3, with its own dataset class. Its PyTorch kernels do not take bfloat16 on a CPU."""
    from generative_recommenders.common import HammerKernel
    from generative_recommenders.dlrm_v3 import configs
    from generative_recommenders.dlrm_v3.datasets.movie_lens import DLRMv3MovieLensDataset
    from generative_recommenders.modules.dlrm_hstu import DlrmHSTU

    config = configs.get_hstu_configs("movielens-20m")
    tables = configs.get_embedding_table_config("movielens-20m")
    config.hstu_input_dropout_ratio = config.hstu_linear_dropout_rate = 0.0
    config.hstu_embedding_table_dim = config.hstu_transducer_embedding_dim = width
    config.hstu_attn_linear_dim = config.hstu_attn_qk_dim = width // config.hstu_num_heads
    config.hstu_attn_num_layers, config.max_seq_len = layers, longest
    for table in tables.values():
        table.num_embeddings, table.embedding_dim = 10_000, width
        table.data_type = torchrec.DataType.FP32
    names = {"movieId": "sequence_item_ids", "rating": "sequence_ratings"}
    frame = histories.rename(columns=names | {"timestamp": "sequence_timestamps"})
    with tempfile.NamedTemporaryFile("w") as file:
        frame.map(lambda own: ",".join(map(str, own))).rename_axis("user_id").to_csv(file.name)
        dataset = DLRMv3MovieLensDataset(config, file.name, is_inference=False)

    def build() -> torch.nn.Module:
        model = DlrmHSTU(config, tables, is_inference=False, bf16_training=False)
        model._embedding_collection = torchrec.EmbeddingCollection(list(tables.values()))
        model.set_hammer_kernel(HammerKernel.PYTORCH)
        return model

    def draw(users: list[int]) -> tuple[Any, ...]:
        dataset.load_query_samples(users)
        samples = dataset.get_samples(users)
        return samples.uih_features_kjt, samples.candidates_features_kjt

    def optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), 0.01)

    case = Case(build, lambda model, *x: sum(model(*x)[2].values()), draw, optimizer, batch_size)
    return case


def batches(case: Case, users: int, steps: int) -> Iterator[tuple[Any, ...]]:
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        yield case.draw(torch.randperm(users, generator=generator)[: case.batch_size].tolist())


def step_of(case: Case, model: torch.nn.Module) -> Any:
    row_wise = ParameterConstraints(sharding_types=["row_wise"])
    constraints = {one.table.path: row_wise for one in tpurec.plan(model).tables}
    tpurec.shard(model, tpurec.plan(model, constraints=constraints))
    return tpurec.compile(model, case.optimizer(model), loss_fn=case.loss_fn)


def compare(case: Case, users: int, steps: int, log: list[Any]) -> tuple[int, float, float, float]:
    """The compilations, the largest difference, and both mean times in the steps without one."""
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()):
        stock = case.build()
    step, optimizer = step_of(case, copy.deepcopy(stock)), case.optimizer(stock)
    differences, times = [], []
    log.clear()
    for number, batch in enumerate(batches(case, users, steps)):
        torch.manual_seed(number)  # so that both draw the same negatives
        started, compiled = time.perf_counter(), len(log)
        optimizer.zero_grad()
        (expected := case.loss_fn(stock, *batch)).backward()
        optimizer.step()
        between = time.perf_counter()
        torch.manual_seed(number)
        differences.append(abs(step(*batch).item() / expected.item() - 1))
        if len(log) == compiled:
            times.append((between - started, time.perf_counter() - between))
    return len(log), max(differences), *torch.tensor(times).mean(0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--steps", type=int)
    given, log = parser.parse_args(), []
    jax.config.update("jax_num_cpu_devices", 1 if given.speed else 2)
    sys.path.append(str(given.checkout))
    logging.getLogger("tpurec").setLevel(logging.INFO)
    logging.getLogger("tpurec").addFilter(lambda one: "ompiling" in one.msg and log.append(one))
    histories = read_histories(given.data)
    research = (128, 128) if given.speed else (16, 16)
    cases = {
        "SASRec": lambda: research_case("SASRec", histories, *research),
        "HSTU": lambda: research_case("HSTU", histories, *research),
        "DLRM-v3": lambda: ranker_case(
            histories, *((16, 256, 3, 1024) if given.speed else (8, 32, 2, 512))
        ),
    }
    print_header(
        "Model",
        "Compilations",
        "Largest relative difference in the loss",
        *["Eager, ms", "tpurec, ms", "Ratio"] * given.speed,
    )
    for name in given.names or cases:
        case, steps = cases[name](), given.steps or (20 if given.speed else 200)
        count, difference, eager, ours = compare(case, len(histories), steps, log)
        speed = f"{eager * 1e3:.0f}", f"{ours * 1e3:.0f}", f"{eager / ours:.1f}x"
        print_row(name, count, f"{difference:.0e}", *speed * given.speed)
        if not given.speed:
            with (
                tpurec.use_devices(tpurec.describe_tpu("v5p-8", lower_only=True)),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                step = step_of(case, case.build())
                for batch in batches(case, len(histories), 2):
                    step.lower(*batch)


if __name__ == "__main__":
    main()
