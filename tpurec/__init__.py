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
    from tpurec.embeddings.runtime.mesh import use_devices
    from tpurec.embeddings.runtime.offline import describe_tpu
    from tpurec.export import from_pretrained, save_litert, save_pretrained
    from tpurec.modules.bags import EmbeddingBagCollection
    from tpurec.modules.sequences import EmbeddingCollection
    from tpurec.modules.sharding.planning import plan
    from tpurec.modules.sharding.shard import fused_optimizer, shard, unshard
    from tpurec.planners.spec.plans import Plan
    from tpurec.planners.spec.topologies import Topology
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
    "Plan": "planners.spec.plans",
    "Topology": "planners.spec.topologies",
    "TrainPipelineSparseDist": "distributed.pipeline",
    "compile": "step.compiled",
    "describe_tpu": "embeddings.runtime.offline",
    "from_pretrained": "export",
    "fused_optimizer": "modules.sharding.shard",
    "init": "cluster",
    "load": "checkpoints",
    "plan": "modules.sharding.planning",
    "register_lowering": "dense.lowerings",
    "save": "checkpoints",
    "save_litert": "export",
    "save_pretrained": "export",
    "shard": "modules.sharding.shard",
    "train_on_ray": "training.on_ray",
    "unshard": "modules.sharding.shard",
    "use_devices": "embeddings.runtime.mesh",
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
