"""TorchRec models on TPU.

Names load on first use, so that the command line starts without torch or jax.
"""

import ast
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

# The one list of public names. Type checkers and the manual read it as it stands, and `_MODULES`
# is parsed from it.
# ruff: noqa: F401
if TYPE_CHECKING:
    from tpurec.checkpoints import load, save
    from tpurec.cluster import init
    from tpurec.dense.lowerings import register_lowering
    from tpurec.distributed.model_parallel import DistributedModelParallel
    from tpurec.distributed.pipeline import TrainPipelineSparseDist
    from tpurec.distributed.planner import EmbeddingShardingPlanner
    from tpurec.embeddings.runtime.mesh import use_devices
    from tpurec.embeddings.runtime.offline import describe_tpu
    from tpurec.export import from_pretrained, save_litert, save_pretrained
    from tpurec.modules.bags import EmbeddingBagCollection
    from tpurec.modules.sequences import EmbeddingCollection
    from tpurec.modules.sharding.shard import fused_optimizer, shard, unshard
    from tpurec.optim.fused_state import keep_fused_state
    from tpurec.planners.spec.plans import Plan
    from tpurec.planners.spec.topologies import Topology
    from tpurec.retrieval import top_k
    from tpurec.serving.recommender import Recommender
    from tpurec.serving.scorer import Scorer
    from tpurec.step.compiled import compile
    from tpurec.step.planning import plan
    from tpurec.training.on_ray import train_on_ray
    from tpurec.training.settings import JobSettings

_MODULES = {
    alias.name: node.module
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("tpurec.")
    for alias in node.names
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'tpurec' has no attribute {name!r}")
    module = importlib.import_module(_MODULES[name])
    if "torch" in sys.modules:
        importlib.import_module("tpurec.device").claim()
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
