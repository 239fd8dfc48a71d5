"""Recommends with a language model, for which each item is three tokens: its semantic id.

Item vectors come in, and become `codes`. A `decoder` learns to write the next item's, and `search`
holds it to the real items of a `trie`. The files of `pretrained` go out to vLLM or SGLang, which
`client` asks. This folder knows nothing of the job, which `training.semantic` ties it to.
"""

import importlib.util

DEPTH, MAX_BEAMS = 3, 1000
MAX_CODEBOOK_SIZE = 1024

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
TRIE, ITEM_IDS = "trie_output_head.safetensors", "model.items.parquet"
PROBE = b"logprobs_after_token_0"
"""In the metadata of `ITEM_IDS`, so that a client can tell whether a server has the same model."""


def check_installed() -> None:
    if not importlib.util.find_spec("transformers"):
        raise ImportError(
            "--model semantic needs transformers. Install the extra: "
            "pip install 'tpurec[generative]'."
        )
