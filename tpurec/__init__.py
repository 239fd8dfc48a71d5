"""TorchRec models on TPU.

Names load on first use, so that the command line starts without torch or jax.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpurec.checkpoints import load, save
    from tpurec.cluster import init
    from tpurec.dense.lowerings import register_lowering
    from tpurec.distributed.model_parallel import DistributedModelParallel
    from tpurec.distributed.pipeline import TrainPipelineSparseDist
    from tpurec.distributed.planner import EmbeddingShardingPlanner
    from tpurec.embeddings.mesh import use_devices
    from tpurec.embeddings.offline import describe_tpu
    from tpurec.export import from_pretrained, save_litert, save_pretrained
    from tpurec.modules.bags import EmbeddingBagCollection
    from tpurec.modules.planning import plan
    from tpurec.modules.sequences import EmbeddingCollection
    from tpurec.modules.sharding import fused_optimizer, shard, unshard
    from tpurec.planners.plans import Plan
    from tpurec.planners.topologies import Topology
    from tpurec.step.compiled import compile
    from tpurec.training.on_ray import train_on_ray
    from tpurec.training.settings import JobSettings

__all__ = [
    "DistributedModelParallel",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "EmbeddingShardingPlanner",
    "JobSettings",
    "Plan",
    "Topology",
    "TrainPipelineSparseDist",
    "compile",
    "describe_tpu",
    "from_pretrained",
    "fused_optimizer",
    "init",
    "load",
    "plan",
    "register_lowering",
    "save",
    "save_litert",
    "save_pretrained",
    "shard",
    "train_on_ray",
    "unshard",
    "use_devices",
]

_MODULES = {
    "DistributedModelParallel": "distributed.model_parallel",
    "EmbeddingBagCollection": "modules.bags",
    "EmbeddingCollection": "modules.sequences",
    "EmbeddingShardingPlanner": "distributed.planner",
    "JobSettings": "training.settings",
    "Plan": "planners.plans",
    "Topology": "planners.topologies",
    "TrainPipelineSparseDist": "distributed.pipeline",
    "compile": "step.compiled",
    "describe_tpu": "embeddings.offline",
    "from_pretrained": "export",
    "fused_optimizer": "modules.sharding",
    "init": "cluster",
    "load": "checkpoints",
    "plan": "modules.planning",
    "register_lowering": "dense.lowerings",
    "save": "checkpoints",
    "save_litert": "export",
    "save_pretrained": "export",
    "shard": "modules.sharding",
    "train_on_ray": "training.on_ray",
    "unshard": "modules.sharding",
    "use_devices": "embeddings.mesh",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tpurec' has no attribute {name!r}")
    module = importlib.import_module(f"tpurec.{_MODULES[name]}")
    if "torch" in sys.modules:
        importlib.import_module("tpurec.device").claim()
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
