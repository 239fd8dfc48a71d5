"""The baseline of serving.py: an export in stock TorchRec, which scores one request at a time.

The web server, the checks of a request and its encoding are those of `tpurec serve`.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torchrec
from torchrec.models.dlrm import DLRM

from tpurec.serving import server
from tpurec.serving.columns import RawColumns
from tpurec.serving.limits import MAX_IDS, MAX_ROWS, Limits
from tpurec.serving.requests import Extent, Request
from tpurec.serving.service import Service
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.model.models import table_configs


class StockScorer:
    """TorchRec's own DLRM and tables, with the methods of `tpurec.Scorer` that a server calls."""

    max_rows, max_ids, extent = MAX_ROWS, MAX_IDS, Extent(MAX_ROWS)

    def __init__(self, export: Path) -> None:
        config = json.loads((export / "config.json").read_text())
        tables = torchrec.EmbeddingBagCollection(table_configs(config))
        self._model = DLRM(tables, config["num_dense"], **config["arguments"]).eval()
        self._model.load_state_dict(safetensors.torch.load_file(export / "model.safetensors"))
        encoding = Encoding.from_json(config["encoding"])
        self._features, self._columns = encoding.features, RawColumns(encoding, MAX_ROWS, MAX_IDS)
        self.inputs, self.outputs = self._columns.inputs, ["probability"]
        self.datatypes = {"probability": "FP32"}
        self.admit = self._columns.admit
        for example in self._columns.examples():
            self.score_batch([example])

    @torch.inference_mode()
    def score_batch(self, requests: Sequence[Request]) -> list[dict[str, np.ndarray]]:
        [request] = requests
        rows = self._columns.encode([request])
        # Criteo has one id in each cell. Told so, TorchRec need not sum the lengths of each key.
        sparse = torchrec.KeyedJaggedTensor(
            self._features,
            torch.from_numpy(rows.ids.T.ravel()),
            offsets=torch.arange(rows.ids.size + 1),
            stride=len(rows),
            length_per_key=[len(rows)] * len(self._features),
        )
        logits = self._model(torch.from_numpy(rows.dense), sparse)
        return [{"probability": logits.sigmoid().numpy().ravel()}]

    def counts(self) -> dict[str, tuple[int, int]]:
        return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="of a DLRM that was trained on Criteo")
    parser.add_argument("--threads", type=int, default=1, help="of torch's operators")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--grpc-port", type=int, default=8001)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    service = Service(limits=Limits(batching=False))
    service.swap(StockScorer(given.export))
    server.run(service, port=given.port, grpc_port=given.grpc_port)


if __name__ == "__main__":
    main()
