"""What loading a model of either task begins with, and the errors that it may end in."""

import contextlib
import os
from collections.abc import Iterator

import torch
from jax.sharding import Mesh

from tpurec.buckets import AnyPath
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import make_mesh
from tpurec.embeddings.runtime.targets import target_of
from tpurec.serving.programs import Size
from tpurec.serving.saved import SavedModel, open_saved
from tpurec.training.settings import RANKING, check_precision, check_task

ROWS_LIMIT, IDS_LIMIT = 2**20, 2**26

Source = str | os.PathLike[str] | AnyPath | SavedModel


@contextlib.contextmanager
def loading(
    path: Source, task: str, trust_code: bool, largest: Size, precision: str | None
) -> Iterator[tuple[SavedModel, Mesh, str]]:
    """Yields the model, its devices and its precision. An error in the block gains the path."""
    check_precision(precision)
    for name, value, limit in zip(largest._fields, largest, (ROWS_LIMIT, IDS_LIMIT), strict=True):
        if not 1 <= value <= limit:
            raise ValueError(f"The most {name} of a batch must be 1 to {limit:,}, not {value}.")
    if processes.count() > 1:
        raise ValueError("A model is served by one process. Start a server on each host.")
    saved = path if isinstance(path, SavedModel) else open_saved(path, trust_code)
    other = "Recommender" if task == RANKING else "Scorer"
    check_task(saved.config, task, saved.path, f"Use tpurec.{other}.")
    mesh = make_mesh()
    usual = "medium" if target_of(mesh).tpu_kind else torch.get_float32_matmul_precision()
    try:
        yield saved, mesh, precision or usual
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"The config in {saved.path} is damaged ({error!r}).") from error
    except (ValueError, FloatingPointError) as error:
        raise ValueError(f"Cannot serve {saved.path}: {str(error).rstrip('.')}.") from error
