"""Models, each with a batch, against which the planner's count of a tower is checked."""

import runpy
from pathlib import Path

import torch
from torchrec import EmbeddingBagCollection
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain
from workload import MLPERF_TOWER, NUM_DENSE, Workload

DLRM_V4 = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "dlrm_v4.py"))


def dlrm(batch_size, width, crosses, ids=1):
    """MLPerf's layers, over 26 tables of 10,000 rows."""
    workload = Workload((10_000,) * 26, (ids,) * 26, width, batch_size, zipf=0)
    tables, (bottom, *others) = EmbeddingBagCollection(workload.configs()), MLPERF_TOWER
    layers = [*bottom[:-1], width], *others[: 3 if crosses else 1]
    model = DLRMTrain((DLRM_DCN if crosses else DLRM)(tables, NUM_DENSE, *layers))
    labels = torch.randint(2, (batch_size,))
    return model, (Batch(torch.randn(batch_size, NUM_DENSE), workload.features(0), labels),)


def hstu(batch_size, positions, width):
    """The example's DLRMv4, over two small tables."""
    tables = {"item": (10_000, positions), "user": (10_000, 1)}
    return DLRM_V4["Ranker"](tables, width), DLRM_V4["draw"](tables, batch_size)
