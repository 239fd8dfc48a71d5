"""Recommends with a language model, for which each item is three tokens: its semantic id.

Item vectors come in, and become `codes`. A `decoder` learns to write the next item's, and `search`
holds it to the real items of a `trie`. The files of `pretrained` go out to vLLM or SGLang, which
`client` asks. This folder knows nothing of the job, which `training.next_item.semantic` ties it to.
"""

import importlib.util

DEPTH, MAX_BEAMS = 3, 1000
MAX_CODEBOOK_SIZE = 1024
"""vLLM takes at most so many allowed tokens."""

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
TRIE = "trie_output_head.safetensors"


def check_installed() -> None:
    if not importlib.util.find_spec("transformers"):
        raise ImportError(
            "--model semantic needs transformers. Install the extra: "
            "pip install 'tpurec[generative]'."
        )
