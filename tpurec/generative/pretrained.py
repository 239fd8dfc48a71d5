"""What a Hugging Face folder needs beside the decoder's weights, for an engine to recommend."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from tpurec.generative import DEPTH, PROBE, TOKENIZER, TOKENIZER_CONFIG, TRIE
from tpurec.generative.trie import Trie

_END = "<end>"


def engine_config(decoder: Any, trie: Trie, max_history: int, beams: int) -> dict[str, Any]:
    own = {"codebook_size": trie.codebook_size, "max_history": max_history, "beams": beams}
    additions = {"dtype": "float32", "beam_trie_output_head": True, "semantic_ids": own}
    return decoder.config.to_diff_dict() | additions


def engine_files(trie: Trie) -> dict[str, bytes]:
    # Under this name, transformers 4 finds the class too.
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "pad_token": _END}
    options["padding_side"] = "left"
    return {
        TOKENIZER: _tokenizer(trie.codebook_size).to_str().encode(),
        TOKENIZER_CONFIG: json.dumps(options, indent=2).encode(),
        TRIE: _sglang_trie(trie),
    }


def item_table(decoder: Any, ids: pa.Array, tokens: np.ndarray, counts: np.ndarray) -> pa.Table:
    probe = decoder(torch.zeros(1, 1, dtype=torch.long)).logits.flatten().log_softmax(0)
    lists = pa.FixedSizeListArray.from_arrays(tokens.ravel(), DEPTH)
    columns = {"item": ids, "tokens": lists, "count": counts}
    return pa.table(columns, metadata={PROBE: json.dumps(probe.tolist())})


def _tokenizer(codebook_size: int) -> Tokenizer:
    """It has no token for unknown text, and so refuses that."""
    words = [f"<{level}_{code}>" for level in "abc" for code in range(codebook_size)] + [_END]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}))
    split = pre_tokenizers.Split(Regex("<[^<>]*>"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), split])
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def _sglang_trie(trie: Trie) -> bytes:
    codes = np.split(trie.tokens % trie.codebook_size, trie.levels[:-1])[1:]
    tensors = {"root_token_ids": codes[0]}
    for depth in range(1, DEPTH):
        tensors[f"level{depth}_offsets"] = trie.offsets_above(depth)
        tensors[f"level{depth}_token_ids"] = codes[depth]
    sizes = {"codebook_size": trie.codebook_size, "num_codebooks": DEPTH}
    metadata = {"format_version": 1, "token_start": 0, **sizes}
    return safetensors.numpy.save(tensors, {name: str(own) for name, own in metadata.items()})
