"""Loads a model for a server, whichever task it was trained for."""

from typing import Any

from tpurec.serving.recommender import Recommender
from tpurec.serving.saved import open_saved
from tpurec.serving.scorer import Scorer
from tpurec.training.settings import NEXT_ITEM, task_of


def load_model(path: str, *, trust_code: bool = False, **options: Any) -> Scorer | Recommender:
    saved = open_saved(path, trust_code)
    return (Recommender if task_of(saved.config) == NEXT_ITEM else Scorer)(saved, **options)
