"""Reads the calls, types and donations from a lowered program's text."""

import json
import re
from collections import Counter
from typing import NamedTuple

LOOKUP = "SparseDenseMatmulOp"
UPDATE = "SparseDenseMatmulGradOpWithOptimizerUpdate"
PALLAS = "tpu_custom_call"
RAGGED = "ragged_all_to_all"


class Type(NamedTuple):
    shape: tuple
    dtype: str


class Call(NamedTuple):
    name: str
    operands: list
    results: list
    text: str

    @property
    def config(self):
        text = re.search(r'backend_config = "(.*?)"', self.text)[1]
        return json.loads(text.replace("\\22", '"'))

    @property
    def kernel(self):
        return re.search(r'kernel_name = "(\w+)"', self.text)[1]


def types_in(text):
    found = re.findall(r"tensor<((?:\d+x)*)(\w+)>", text)
    return [Type(tuple(map(int, sizes.split("x")[:-1])), dtype) for sizes, dtype in found]


class Program:
    def __init__(self, text):
        self.text = text
        self.calls = [
            Call(found[1], types_in(found[2]), types_in(found[3]), found[0])
            for found in re.finditer(r"custom_call @(\w+).* : \((.*)\) -> (.*)", text)
        ]
        self.counts = Counter(call.name for call in self.calls)
        signature = re.search(r"func.func public @main\((.*?)\) -> ", text)[1].split("%arg")[1:]
        self.donated = [types_in(own)[0] for own in signature if "tf.aliasing_output" in own]
        self.on_host = [types_in(own)[0] for own in signature if "pinned_host" in own]
        self.precisions = set(re.findall(r"dot_general.*precision = \[(\w+)", text))
        self.padded_exchanges = text.count('"stablehlo.all_to_all"')

    def named(self, name):
        return [call for call in self.calls if call.name == name]
