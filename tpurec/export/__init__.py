"""Ships a trained model: as safetensors in the Hugging Face layout, or as a LiteRT file.

A model, or the folder of a run, comes in. Files go out, whole or not at all (`outputs`), and
`from_pretrained` turns the safetensors back into a model.
"""

from tpurec.export.litert import save_litert
from tpurec.export.reading import from_pretrained
from tpurec.export.writing import save_pretrained

__all__ = ["from_pretrained", "save_litert", "save_pretrained"]
