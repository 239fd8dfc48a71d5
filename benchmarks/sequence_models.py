"""Trains Meta's generative recommenders through `tpurec.compile`, and compares with eager PyTorch.

    python benchmarks/sequence_models.py CHECKOUT DATA losses [NAME...]  # on 2 devices
    python benchmarks/sequence_models.py CHECKOUT DATA speed [NAME...]   # on 1
    python benchmarks/sequence_models.py CHECKOUT DATA memory
    python benchmarks/sequence_models.py CHECKOUT DATA loop  # DLRM-v3's own, with its checkpoints

The models' code is unchanged, and their batches are MovieLens users' histories. The checkout of
meta-recsys/generative-recommenders needs gin-config and pandas.
"""

import argparse
import contextlib
import copy
import logging
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import dlrm_v3_loop
import jax
import numpy as np
import pandas as pd
import torch
import torchrec
from torchrec.distributed.planner import ParameterConstraints
from turns import milliseconds, print_header, print_row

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


def read_ratings(data: Path) -> pd.DataFrame:
    """By user and then by time, with movies numbered from 1 and whole stars."""
    ratings = pd.read_csv(data / "movielens" / "ratings.csv").sort_values(
        "timestamp", kind="stable"
    )
    ratings["movieId"] = ratings["movieId"].factorize()[0] + 1
    ratings["rating"] = ratings["rating"].round().clip(lower=1).astype(int)
    return ratings.sort_values("userId", kind="stable")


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
        with contextlib.redirect_stdout(None):  # each layer announces its weights
            return build_aloud()

    def build_aloud() -> torch.nn.Module:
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


def ranker_parts(histories: pd.DataFrame, width: int, layers: int, longest: int) -> tuple[Any, Any]:
    """DLRM-v3's builder and its dataset. Its PyTorch kernels take no half precision on a CPU."""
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

    return build, dataset


def ranker_case(histories: pd.DataFrame, batch_size: int, *sizes: int) -> Case:
    build, dataset = ranker_parts(histories, *sizes)

    def draw(users: list[int]) -> tuple[Any, ...]:
        dataset.load_query_samples(users)
        samples = dataset.get_samples(users)
        return samples.uih_features_kjt, samples.candidates_features_kjt

    def optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), 0.01)

    return Case(build, lambda model, *x: sum(model(*x)[2].values()), draw, optimizer, batch_size)


def batches(case: Case, users: int, steps: int) -> Iterator[tuple[Any, ...]]:
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        yield case.draw(torch.randperm(users, generator=generator)[: case.batch_size].tolist())


def step_of(case: Case, model: torch.nn.Module) -> Any:
    row_wise = ParameterConstraints(sharding_types=["row_wise"])
    constraints = {one.table.path: row_wise for one in tpurec.plan(model).tables}
    tpurec.shard(model, tpurec.plan(model, constraints=constraints))
    return tpurec.compile(model, case.optimizer(model), loss_fn=case.loss_fn)


def eager_step_of(case: Case, model: torch.nn.Module, noise: float = 0) -> Callable[..., Any]:
    optimizer = case.optimizer(model)
    for parameter in model.parameters():
        parameter.data *= 1 + noise * torch.randn_like(parameter)

    def step(*batch: Any) -> torch.Tensor:
        optimizer.zero_grad()
        (loss := case.loss_fn(model, *batch)).backward()
        optimizer.step()
        return loss

    return step


def train(case: Case, users: int, for_speed: bool, log: list[Any]) -> tuple[Any, Any]:
    """Losses [step, contender], and the times of the steps in which nothing was compiled.

    The contenders are eager PyTorch, ours, and eager PyTorch from weights a rounding apart.
    """
    torch.manual_seed(0)
    stock = case.build()
    steps = [eager_step_of(case, stock), step_of(case, copy.deepcopy(stock))]
    steps += [] if for_speed else [eager_step_of(case, copy.deepcopy(stock), 1e-7)]
    losses, times = [], []
    log.clear()
    for number, batch in enumerate(batches(case, users, 20 if for_speed else 200)):
        compiled, clock = len(log), [time.perf_counter()]
        for step in steps:
            torch.manual_seed(number)  # so that all draw the same negatives
            losses.append(step(*batch).item())
            clock.append(time.perf_counter())
        times += [np.diff(clock)] if len(log) == compiled else []
    return np.reshape(losses, (-1, len(steps))), np.array(times)


def compare_models(histories: pd.DataFrame, names: list[str], for_speed: bool) -> None:
    log: list[logging.LogRecord] = []
    logging.getLogger("tpurec").setLevel(logging.INFO)
    logging.getLogger("tpurec").addFilter(lambda one: "ompiling" in one.msg and log.append(one))
    research, ranker = (
        ((128, 128), (16, 256, 3, 1024)) if for_speed else ((16, 16), (8, 32, 2, 512))
    )
    cases = {
        "SASRec": lambda: research_case("SASRec", histories, *research),
        "HSTU": lambda: research_case("HSTU", histories, *research),
        "DLRM-v3": lambda: ranker_case(histories, *ranker),
    }
    differences = "Loss, 50 steps", "200 steps", "Eager against itself"
    print_header(
        "Model", "Compilations", *(("Eager", "Ours", "Speed-up") if for_speed else differences)
    )
    for name in names or cases:
        case = cases[name]()
        losses, times = train(case, len(histories), for_speed, log)
        if for_speed:
            eager, ours = times.mean(0)
            print_row(
                name, len(log), milliseconds(eager), milliseconds(ours), f"{eager / ours:.2f}x"
            )
            continue
        _, ours, eager = abs(losses / losses[:, :1] - 1).T
        print_row(name, len(log), *(f"{own.max():.0e}" for own in (ours[:50], ours, eager)))
        with tpurec.use_devices(tpurec.describe_tpu("v5p-8", lower_only=True)):
            step = step_of(case, case.build())
        for batch in batches(case, len(histories), 4):  # so that the longest history varies
            step.lower(*batch)


def compare_memory() -> None:
    """The temporaries of one attention's step, for 2 histories and 4 heads of width 64."""
    from generative_recommenders.ops.pytorch.pt_hstu_attention import pytorch_hstu_mha

    def hstu(x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return pytorch_hstu_mha(x.shape[1], 0.1, *x.flatten(0, 1).unbind(1), offsets)

    def softmax(x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        parts = x.permute(2, 0, 3, 1, 4)
        return torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True)

    def temporaries(attend: Callable[..., torch.Tensor], length: int) -> int:
        def loss_fn(model: torch.nn.Module, x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
            return attend(model(x).unflatten(2, (3, 4, 64)), offsets).square().mean()

        model = torch.nn.Linear(64, 3 * 4 * 64)
        step = tpurec.compile(model, torch.optim.SGD(model.parameters()), loss_fn=loss_fn)
        lowered = step.lower(torch.zeros(2, length, 64), torch.arange(3) * length)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    print_header("Attention", "MiB at 1,024", "MiB at 4,096", "Ratio")
    for name, attend in {"HSTU": hstu, "scaled_dot_product_attention": softmax}.items():
        short, long = temporaries(attend, 1024), temporaries(attend, 4096)
        print_row(name, short // 2**20, long // 2**20, f"{long / short:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["losses", "speed", "memory", "loop"])
    parser.add_argument("names", nargs="*")
    given = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 1 if given.part in ("speed", "memory") else 2)
    sys.path.append(str(given.checkout))
    histories = read_ratings(given.data).groupby("userId").agg(list)
    if given.part == "memory":
        compare_memory()
    elif given.part == "loop":
        dlrm_v3_loop.compare(*ranker_parts(histories, 32, 2, 512))
    else:
        compare_models(histories, given.names, given.part == "speed")


if __name__ == "__main__":
    main()
