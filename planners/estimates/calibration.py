"""The saved factors by which measurements correct the time model, for each kind of device."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from tpurec.machine import user_folder
from tpurec.planners.estimates.costs import PRICED
from tpurec.planners.spec.topologies import GENERATIONS

FORMAT_VERSION = 2

_TPU_PRICES_OF_FORMAT_1 = {"exchanges": 10 / 12.5, "rows": 15 / 4, "sparsecore_ids": 4 / 1.3}
_TPU_PRICES_OF_FORMAT_1 |= {"memory_bytes": 0.85, "wire_bytes": 0.9}
"""The prices that its factors multiplied, as multiples of today's."""


def calibration_path() -> Path:
    usual = user_folder("XDG_CONFIG_HOME", ".config") / "calibration.json"
    return Path(os.environ.get("TPUREC_CALIBRATION") or usual)


def load_factors(generation: str) -> dict[str, float]:
    return _load().get(generation, {})


def save_factors(generation: str, factors: Mapping[str, float]) -> Path:
    path = calibration_path()
    saved = {"format_version": FORMAT_VERSION, "factors": _load() | {generation: dict(factors)}}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}")  # the processes of a host all write it
    draft.write_text(json.dumps(saved, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)
    return path


def _load() -> dict[str, dict[str, float]]:
    path = calibration_path()
    if not os.path.exists(path):  # unlike `path.exists`, also in a home that may not be entered
        return {}
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] not in (1, FORMAT_VERSION):
            raise ValueError(f"its format version is {saved['format_version']!r}")
        for factors in saved["factors"].values():
            for name, factor in factors.items():
                if name not in PRICED or not 0 < factor < float("inf"):
                    raise ValueError(f"it has {name}={factor}")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a calibration that this release reads ({error}). Delete it, and run "
            "`tpurec calibrate` again if you like."
        ) from None
    for generation, factors in saved["factors"].items() if saved["format_version"] == 1 else ():
        if generation in (*GENERATIONS, "tpu"):
            ratios = _TPU_PRICES_OF_FORMAT_1.items()
            factors |= {name: factors.get(name, 1) * ratio for name, ratio in ratios}
        factors["source_bytes"] = factors.get("memory_bytes", 1)  # which had one price
    return saved["factors"]
