"""A decoder of semantic ids as a folder that transformers, vLLM and SGLang load."""

import json
import zlib
from typing import Any

from torch import nn

from tpurec.export.items import as_parquet
from tpurec.export.outputs import ITEM_IDS, RUN_CONFIG
from tpurec.export.writing import Pieces
from tpurec.generative.pretrained import engine_config, engine_files, item_table
from tpurec.training.next_item.configs import catalogue_of, trie_of


def semantic_files(decoder: nn.Module, run: dict[str, Any]) -> tuple[dict, dict[str, Pieces]]:
    """Its config.json, which is the engines', and the files beside its weights.

    `run` has a file of its own, since engines copy and print their config.
    """
    trie, items = trie_of(run), catalogue_of(run)
    config = engine_config(decoder, trie, run["arguments"]["max_history"], run["beams"])
    whole = engine_files(trie) | {RUN_CONFIG: json.dumps(run).encode()}
    files: dict[str, Pieces] = {name: iter([content]) for name, content in whole.items()}
    files[ITEM_IDS] = as_parquet(item_table(decoder, items.ids, trie.item_tokens, items.counts))
    return config | {"tpurec_run_checksum": zlib.crc32(whole[RUN_CONFIG])}, files
