"""`tpurec.save_litert`."""

import contextlib
import importlib.util
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch
from torch import nn

from tpurec.checkpoints.contents import materialise, unwrapped
from tpurec.embeddings.runtime import processes
from tpurec.export import outputs, tables
from tpurec.export.padded import PaddedModel, check_supported, named_results

MAX_BYTES = 2**31 - 2**24
"""A FlatBuffer's 2 GiB, less room for the graph."""


def check_installed() -> None:
    if not importlib.util.find_spec("litert_torch"):
        raise ImportError(
            "LiteRT export needs litert-torch. Install tpurec with its [litert] extra."
        )


def save_litert(
    model: nn.Module,
    path: str | os.PathLike[str],
    example: Sequence[Any],
    *,
    bag_size: int | Mapping[str, int] | None = None,
    config: Mapping[str, Any] | None = None,
    quantize: str | None = None,
    overwrite: bool = False,
) -> dict[str, list[int]]:
    """Write a .tflite file that computes `model(*example)` in eval mode, and run it as a check.

    The file's inputs are the example's tensors, named as in `forward`, and for each sparse feature
    an int32 matrix with a bag in each row, padded with -1. Returns their shapes, which are fixed.

    Args:
        bag_size: room for so many ids, for all features or by name. The default is the length of
            the example's longest bag.
        config: anything that JSON can hold, to be kept in the file's metadata as "config.json".
        quantize: "int8" for row-wise quantised tables.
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
    with outputs.drafting_file(where) as draft:
        _write(draft, _convert(padded), [*padded.example], [*expected], config)
        _compare(_run(draft, padded.example), expected, "In LiteRT it")
    return {name: list(tensor.shape) for name, tensor in padded.example.items()}


def _check_size(model: nn.Module, in_int8: bool) -> None:
    weights = tables.table_weights(model)
    if in_int8 and not weights:
        raise ValueError("The model has no embedding collection, and only tables are quantised.")
    size = sum(one.nbytes for one in (*model.parameters(), *model.buffers()) if one not in weights)
    size += sum(one.numel() + 8 * len(one) if in_int8 else 4 * one.numel() for one in weights)
    if size > MAX_BYTES:
        raise ValueError(
            f"The model would take {size / 2**30:.2f} GiB, and a LiteRT file holds under 2 GiB. "
            f"Export to safetensors{'' if in_int8 else ', or quantise the tables to int8'}."
        )


def _predict(model: nn.Module, example: Sequence[Any]) -> dict[str, torch.Tensor]:
    modes = {module: module.training for module in model.modules()}
    try:
        return named_results(model.eval()(*example))
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def _converter() -> Iterator[Any]:
    """litert-torch, kept from printing on stdout and from leaving all of JAX in 64 bits."""
    had_64_bits = jax.config.read("jax_enable_x64")
    try:
        jax.config.update("jax_enable_x64", True)  # as its first import does
        with mock.patch.dict(os.environ, LITERT_TORCH_SHOW_PROGRESS="n"):
            yield importlib.import_module("litert_torch")
    finally:
        jax.config.update("jax_enable_x64", had_64_bits)


def _convert(padded: PaddedModel) -> bytes:
    with _converter() as converter:
        try:  # without enable_x64, it would cut 64-bit integers short
            inputs = tuple(padded.example.values())
            return converter.convert(padded, inputs, enable_x64=True).model_content()
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise NotImplementedError(f"LiteRT cannot convert this model: {reason}") from error


def _write(file: Path, content: bytes, inputs: list[str], results: list[str], config: Any) -> None:
    """Names are given only now, since torch would have written them into Python code."""
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools import flatbuffer_utils

    flat = flatbuffer_utils.read_model_from_bytearray(content)
    (signature,) = flat.signatureDefs
    for numbered, names in ((signature.inputs, inputs), (signature.outputs, results)):
        for one in numbered:
            one.name = names[int(one.name.rpartition(b"_")[2])].encode()
    if config is not None:
        flat.metadata = [*(flat.metadata or ()), schema.MetadataT("config.json", len(flat.buffers))]
        flat.buffers.append(schema.BufferT(np.frombuffer(json.dumps(config).encode(), np.uint8)))
    flatbuffer_utils.write_model(flat, str(file))


def _run(file: Path, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(str(file)).get_signature_runner()
    results = run(**{name: tensor.numpy() for name, tensor in inputs.items()})
    return {name: torch.tensor(values) for name, values in results.items()}


def _compare(got: Mapping[str, Any], expected: Mapping[str, Any], where: str) -> None:
    try:
        torch.testing.assert_close(
            got, expected, rtol=1e-3, atol=1e-4, check_dtype=False, check_device=False
        )
    except AssertionError as error:
        raise ValueError(
            f"The model was not exported. {where} gives other results: {error}"
        ) from None
