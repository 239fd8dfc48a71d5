"""`torch.compile(model, backend="tpurec")`, which torch finds by entry point."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.export._trace import _ignore_backend_decomps
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from tpurec.backend.stages import Stages
from tpurec.dense.cache import use_persistent_cache
from tpurec.dense.capture import decompositions
from tpurec.embeddings.runtime.mesh import make_mesh, own_mesh


def compile_graph(module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """Torch derives the backward graph, and XLA compiles both."""
    use_persistent_cache()
    stages = functools.partial(Stages, mesh=own_mesh(make_mesh()), jagged=set())
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(stages(graph)),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
    )
    # Torch's own kernels for attention and the like have backward operators that XLA lacks.
    with sdpa_kernel(SDPBackend.MATH), _ignore_backend_decomps():
        return backend(module, examples)
