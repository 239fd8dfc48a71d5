"""`tpurec.save_litert`."""

import contextlib
import importlib.util
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

import jax
import numpy as np
import torch
from torch import nn

from tpurec.checkpoints.contents import materialise, unwrapped
from tpurec.embeddings.runtime import processes
from tpurec.export import outputs, tables
from tpurec.export.padded import BagSize, Inputs, PaddedModel, check_supported, named_results
from tpurec.files import drafting_file

MAX_BYTES = 2**31 - 2**24
"""A FlatBuffer's 2 GiB, less room for the graph."""

_PROGRESS = "LITERT_TORCH_SHOW_PROGRESS"


def check_installed() -> None:
    if not importlib.util.find_spec("litert_torch"):
        raise ImportError(
            "LiteRT export needs litert-torch. Install tpurec with its [litert] extra."
        )


def save_litert(
    model: nn.Module,
    path: str | os.PathLike[str],
    example: Sequence[object],
    *,
    bag_size: BagSize = None,
    config: Mapping[str, object] | None = None,
    quantize: str | None = None,
    overwrite: bool = False,
) -> dict[str, list[int]]:
    """Write a .tflite file that computes `model(*example)` in eval mode, and run it as a check.

    The file's inputs are the example's tensors, named as in `forward`, and for each sparse feature
    an int32 matrix with a bag in each row, padded with -1. Returns their shapes, which are fixed.
    Under `out_of_range="wrap"` the file wraps every other int32 id, as the model does.

    Args:
        bag_size: room for so many ids, for all features or by name. The default is the length of
            the example's longest bag.
        config: anything that JSON can hold, to be kept in the file's metadata as "config.json".
        quantize: "int8" for row-wise quantised tables.

    Example:
        >>> import tempfile, torchrec, tpurec
        >>> table = torchrec.EmbeddingBagConfig(100, 4, name="t", feature_names=["item"])
        >>> ids, lengths = torch.tensor([7]), torch.tensor([1])
        >>> item = torchrec.KeyedJaggedTensor(["item"], ids, lengths=lengths)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model = tpurec.EmbeddingBagCollection([table])
        ...     tpurec.save_litert(model, f"{folder}/model.tflite", (item,), bag_size=3)
        {'item': [1, 3]}
    """
    check_installed()
    tables.check_quantize(quantize)
    if processes.count() > 1:
        raise NotImplementedError("Export to LiteRT in a lone process, from a checkpoint.")
    if not isinstance(example, tuple | list):
        raise TypeError("example must be a tuple of the model's arguments.")
    model, where = unwrapped(model), outputs.locate(path)
    outputs.check_free(where, False, overwrite)
    check_supported(model)
    _check_size(model, quantize is not None)
    materialise(model)
    with torch.no_grad():
        expected = _predict(model, example)
        padded = PaddedModel(model, example, bag_size).eval()
        inputs = padded.example.values()
        _compare(dict(zip(expected, padded(*inputs), strict=True)), expected, "With padding it")
        if quantize:
            padded.quantize()
            expected = dict(zip(expected, padded(*inputs), strict=True))
    with drafting_file(where, "export to") as draft:
        _write(draft, _convert(padded), [*padded.example], [*expected], config)
        _compare(_run(draft, padded.example), expected, "In LiteRT it")
    return {name: list(tensor.shape) for name, tensor in padded.example.items()}


def _check_size(model: nn.Module, in_int8: bool) -> None:
    weights = tables.table_weights(model, in_int8)
    size = sum(one.nbytes for one in (*model.parameters(), *model.buffers()) if one not in weights)
    size += sum(one.numel() + 8 * len(one) if in_int8 else 4 * one.numel() for one in weights)
    if size > MAX_BYTES:
        raise ValueError(
            f"The model would take {size / 2**30:.2f} GiB, and a LiteRT file holds under 2 GiB. "
            f"Export to safetensors{'' if in_int8 else ', or quantise the tables to int8'}."
        )


def _predict(model: nn.Module, example: Sequence[object]) -> dict[str, torch.Tensor]:
    modes = {module: module.training for module in model.modules()}
    try:
        return named_results(model.eval()(*example))
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def _converter() -> Iterator[ModuleType]:
    """litert-torch, kept from printing on stdout and from leaving all of JAX in 64 bits."""
    had_64_bits, progress = jax.config.read("jax_enable_x64"), os.environ.get(_PROGRESS)
    try:
        jax.config.update("jax_enable_x64", True)  # as its first import does
        os.environ[_PROGRESS] = "n"
        yield importlib.import_module("litert_torch")
    finally:
        jax.config.update("jax_enable_x64", had_64_bits)
        del os.environ[_PROGRESS]
        if progress is not None:
            os.environ[_PROGRESS] = progress


def _convert(padded: PaddedModel) -> bytes:
    with _converter() as converter:
        try:  # without enable_x64, it would cut 64-bit integers short
            inputs = tuple(padded.example.values())
            return converter.convert(padded, inputs, enable_x64=True).model_content()
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise NotImplementedError(f"LiteRT cannot convert this model: {reason}") from error


def _write(file: Path, model: bytes, inputs: list[str], results: list[str], config: object) -> None:
    """Names are given only now, since torch would have written them into Python code."""
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools import flatbuffer_utils

    flat = flatbuffer_utils.read_model_from_bytearray(model)
    (signature,) = flat.signatureDefs
    for numbered, names in ((signature.inputs, inputs), (signature.outputs, results)):
        for one in numbered:
            one.name = names[int(one.name.rpartition(b"_")[2])].encode()
    if config is not None:
        flat.metadata = [*(flat.metadata or ()), schema.MetadataT("config.json", len(flat.buffers))]
        flat.buffers.append(schema.BufferT(np.frombuffer(json.dumps(config).encode(), np.uint8)))
    flatbuffer_utils.write_model(flat, str(file))


def _run(file: Path, inputs: Inputs) -> dict[str, torch.Tensor]:
    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(str(file)).get_signature_runner()
    results = run(**{name: tensor.numpy() for name, tensor in inputs.items()})
    return {name: torch.tensor(values) for name, values in results.items()}


def _compare(got: dict[str, torch.Tensor], expected: dict[str, torch.Tensor], where: str) -> None:
    try:
        torch.testing.assert_close(
            got, expected, rtol=1e-3, atol=1e-4, check_dtype=False, check_device=False
        )
    except AssertionError as error:
        raise ValueError(
            f"The model was not exported. {where} gives other results: {error}"
        ) from None
