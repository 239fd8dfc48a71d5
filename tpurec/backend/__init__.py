"""`torch.compile(model, backend="tpurec")`, which torch finds by entry point.

Dynamo's graph comes in. A function goes out that runs it, and its backward, as XLA programs.
"""

import functools
from collections.abc import Callable, Sequence

from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from tpurec.backend.stages import Stages
from tpurec.compat.tracing import with_backward
from tpurec.dense.cache import use_persistent_cache
from tpurec.dense.capture import decompositions
from tpurec.embeddings.runtime.mesh import make_mesh, own_mesh


def compile_graph(module: GraphModule, examples: Sequence[object]) -> Callable[..., object]:
    """Torch derives the backward graph, and XLA compiles both."""
    use_persistent_cache()
    stages = functools.partial(Stages, mesh=own_mesh(make_mesh()), jagged=set())
    # Torch's own kernels for attention and the like have backward operators that XLA lacks.
    with sdpa_kernel(SDPBackend.MATH):
        return with_backward(module, examples, decompositions(), stages)
