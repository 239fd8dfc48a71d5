"""Everything that a job is told."""

import math
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from tpurec.buckets import as_path
from tpurec.generative import MAX_BEAMS, MAX_CODEBOOK_SIZE
from tpurec.planners.files.dialects import Hints
from tpurec.planners.spec.plans import Plan
from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.inputs.columns.roles import MIN_COUNT
from tpurec.training.inputs.shuffling import MAX_STREAMS, SHUFFLE_ROWS, STREAMS

RANKING, NEXT_ITEM = TASKS = ("ranking", "next-item")
MODELS = ("dlrm", "dcn", "deepfm", "mmoe")
SEMANTIC = "semantic"
SEQUENTIAL_MODELS = ("sasrec", "hstu", SEMANTIC)
PRECISIONS = ("highest", "high", "medium")
DECAYS = ("none", "linear", "cosine")
FUNCTION = re.compile(r"(.+\.py|[\w.]+):(\w+)")

EMBEDDING_DIM = 16
TABLE_LEARNING_RATE = 0.05
DENSE_LEARNING_RATE = 0.002

DEFAULTS: dict[str, dict[str, Any]] = {
    RANKING: {"model": MODELS[0], "embedding_dim": EMBEDDING_DIM, "epochs": 1},
    NEXT_ITEM: {"model": SEQUENTIAL_MODELS[0], "embedding_dim": 64, "epochs": 200, "patience": 5}
    | {"max_history": 50, "layers": 2, "dropout": 0.5},
}
_SEMANTIC_DEFAULTS = {"embedding_dim": 128, "dropout": 0.2, "beams": 20}
_MAX_SEMANTIC_HISTORY = 2**10

NO_SEMANTIC_START = (
    "--init-from is not for --model semantic, since each run makes its own ids. Leave it out. To "
    "use the vectors of a run of sasrec or hstu, give that as --item-vectors."
)

MAX_COUNT, MAX_STEPS = 2**31, 2**48

_BY_TASK: Any = None
_FROM_EARLIER_RUN = ("model", "embedding_dim", "max_history", "layers", "dropout")
_FOR_SEMANTIC = ("item_vectors", "codebook_size", "beams")
_FOR_NEXT_ITEM = (
    *("user", "item", "time", "max_history", "layers", "dropout", "negatives"),
    *_FOR_SEMANTIC,
)
_FOR_TABLES = ("plan", "negatives", "table_learning_rate")
_FOR_RANKING = (
    *("test", "test_fraction", "validation", "validation_fraction", "streams", "shuffle_rows"),
    "group_by",
)
_LIMITS = {"max_history": 2**13, "layers": 2**7, "negatives": 2**20}
_LIMITS |= {"codebook_size": MAX_CODEBOOK_SIZE, "beams": MAX_BEAMS}

_STEPS = ("max_steps", "warmup_steps", "decay_steps", "validate_every", "checkpoint_every")
_COUNTS = (
    *("epochs", "max_steps", "batch_size", "devices", "embedding_dim", "decay_steps", "patience"),
    *("validate_every", "streams", "shuffle_rows", "checkpoint_every", "keep_checkpoints"),
    *("evict_after", "max_history", "layers", "codebook_size", "beams"),
)
_STEERING = (
    *("model", "batch_size", "seed", "embedding_dim", "learning_rate", "table_learning_rate"),
    *("warmup_steps", "decay", "decay_steps", "validate_every", "patience", "streams"),
    *("shuffle_rows", "evict_after", *_FOR_NEXT_ITEM),
)


@dataclass(frozen=True)
class JobSettings:
    """The settings of a job. Each field is the flag of `tpurec train` of the same name.

    `devices` is for each process. Without `data`, the job trains on a generated click log.
    What is `None` gets the default of the `task`, or the model of the run in `init_from`. See
    docs/training.md, docs/next-item.md and docs/generative.md.

    Example:
        >>> import tpurec
        >>> tpurec.JobSettings("dcn", data=("clicks.tsv",), out="run", patience=3).batch_size
        128
        >>> tpurec.JobSettings(resume=True)
        Traceback (most recent call last):
        ValueError: --resume needs --out, the folder of the run.
    """

    model: str | None = None
    epochs: int = _BY_TASK
    max_steps: int | None = None
    batch_size: int = 128
    seed: int = 0
    plan: Plan | None = None
    devices: int | None = None

    data: tuple[str, ...] = ()
    columns: Choices = field(default_factory=Choices)
    test: tuple[str, ...] = ()
    test_fraction: float | None = None
    validation: tuple[str, ...] = ()
    validation_fraction: float | None = None
    streams: int = STREAMS
    shuffle_rows: int = SHUFFLE_ROWS

    embedding_dim: int | None = None
    learning_rate: float = DENSE_LEARNING_RATE
    table_learning_rate: float = TABLE_LEARNING_RATE
    warmup_steps: int = 0
    decay: str = "none"
    decay_steps: int | None = None
    validate_every: int | None = None
    patience: int | None = None

    out: str | None = None
    checkpoint_every: int | None = None
    keep_checkpoints: int = 2
    resume: bool = False
    overwrite: bool = False
    profile: bool = False

    precision: str | None = None
    separator: str | None = None
    header: bool | None = None
    group_by: str | None = None
    init_from: str | None = None
    evict_after: int | None = None

    task: str = RANKING
    user: str | None = None
    item: str | None = None
    time: str | None = None
    max_history: int | None = None
    layers: int | None = None
    dropout: float | None = None
    negatives: int | None = None

    item_vectors: str | None = None
    codebook_size: int | None = None
    beams: int | None = None

    def __post_init__(self) -> None:
        self._check_task()
        defaults = DEFAULTS[self.task] | (_SEMANTIC_DEFAULTS if self.model == SEMANTIC else {})
        for name, default in defaults.items():
            if getattr(self, name) is None and not (self.init_from and name in _FROM_EARLIER_RUN):
                object.__setattr__(self, name, default)
        if self.decay not in DECAYS:
            raise ValueError(f"--decay is {self.decay!r}; choose one of {', '.join(DECAYS)}.")
        check_precision(self.precision)
        if self.decay_steps and self.decay == "none":
            raise ValueError("--decay-steps needs --decay linear or --decay cosine.")
        for name in _COUNTS:
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{flag(name)} is {value}; give 1 or more.")
        if self.streams > MAX_STREAMS:
            raise ValueError(f"--streams is {self.streams}, and the limit is {MAX_STREAMS}.")
        for name in (*_COUNTS, *_STEPS, "negatives"):
            limit = _LIMITS.get(name, MAX_STEPS if name in _STEPS else MAX_COUNT)
            if (value := getattr(self, name) or 0) > limit:
                raise ValueError(f"{flag(name)} is {value}, and the limit is {limit:,}.")
        Hints.from_flags(self.separator, self.header)
        for name in ("learning_rate", "table_learning_rate", "warmup_steps", "negatives"):
            if not 0 <= (value := getattr(self, name) or 0) < math.inf:
                raise ValueError(f"{flag(name)} is {value}; give 0 or more.")
        if not 0 <= (self.dropout or 0) < 1:
            raise ValueError(f"--dropout is {self.dropout}; give 0 or more, and less than 1.")
        for name in ("data", "test", "validation"):
            if isinstance(getattr(self, name), str):
                raise TypeError(f"{name} must be a tuple of paths, even if there is only one.")
        for name in ("test", "validation"):
            self._check_held_out(name, getattr(self, f"{name}_fraction"))
        self._check_out()
        if self.model == SEMANTIC:
            self._check_decoder(self.max_history or 0, self.layers or 0, self.embedding_dim or 0)

    @staticmethod
    def _check_decoder(length: int, layers: int, width: int) -> None:
        if length > _MAX_SEMANTIC_HISTORY:
            raise ValueError(
                f"--max-history is {length}, and for --model {SEMANTIC} the limit is "
                f"{_MAX_SEMANTIC_HISTORY:,}."
            )
        if (weights := 10 * layers * width**2) > MAX_COUNT:
            raise ValueError(
                f"The decoder would have about {weights:,} weights, and the limit is "
                f"{MAX_COUNT:,}. Lower --embedding-dim or --layers."
            )

    def _check_task(self) -> None:
        if self.task not in TASKS:
            raise ValueError(f"--task is {self.task!r}; choose {' or '.join(TASKS)}.")
        if self.task == RANKING:
            if self.model in SEQUENTIAL_MODELS:
                raise ValueError(f"--model {self.model} needs --task {NEXT_ITEM}.")
            if self.model not in (None, *MODELS) and not FUNCTION.fullmatch(self.model or ""):
                raise ValueError(
                    f"--model is {self.model!r}; choose {', '.join(MODELS)}, or give "
                    "module:function."
                )
            if strays := [name for name in _FOR_NEXT_ITEM if getattr(self, name) is not None]:
                raise ValueError(f"{flag(strays[0])} needs --task {NEXT_ITEM}.")
            return
        if self.model not in (None, *SEQUENTIAL_MODELS):
            choices = "{}, {} or {}".format(*SEQUENTIAL_MODELS)
            raise ValueError(f"--model is {self.model!r}; for the next item choose {choices}.")
        if not self.data:
            raise ValueError(f"--task {NEXT_ITEM} needs --data, a log with an event to a row.")
        plain = asdict(Choices(min_count=self.columns.min_count))
        strays = [name for name, value in asdict(self.columns).items() if value != plain[name]]
        strays += [n for n in _FOR_RANKING if getattr(self, n) != getattr(JobSettings, n)]
        if strays:
            raise ValueError(f"{flag(strays[0])} is for --task {RANKING}. Leave it out.")
        self._check_semantic()

    def _check_semantic(self) -> None:
        if self.model != SEMANTIC:
            if strays := [name for name in _FOR_SEMANTIC if getattr(self, name) is not None]:
                raise ValueError(f"{flag(strays[0])} needs --model {SEMANTIC}.")
            return
        if self.init_from is not None:
            raise ValueError(NO_SEMANTIC_START)
        if self.evict_after is not None:
            raise ValueError(f"--evict-after is not for --model {SEMANTIC}. Leave it out.")
        if self.item_vectors is not None:
            as_path(self.item_vectors, "--item-vectors")
            if strays := [n for n in _FOR_TABLES if getattr(self, n) != getattr(JobSettings, n)]:
                raise ValueError(
                    f"{flag(strays[0])} is for the SASRec that makes item vectors, and with "
                    "--item-vectors there is none. Leave it out."
                )

    def _check_held_out(self, name: str, fraction: float | None) -> None:
        if fraction is not None and getattr(self, name):
            raise ValueError(f"Give --{name} or --{name}-fraction, not both.")
        if fraction is not None and not 0 < fraction < 1:
            raise ValueError(f"--{name}-fraction is {fraction}; choose one between 0 and 1.")

    def _check_out(self) -> None:
        for name in ("checkpoint_every", "resume", "overwrite", "profile"):
            if getattr(self, name) and not self.out:
                raise ValueError(f"{flag(name)} needs --out, the folder of the run.")
        if self.resume and self.overwrite:
            raise ValueError("Give --resume or --overwrite, not both.")
        out = None if self.out is None else as_path(self.out, "--out")
        start = None if self.init_from is None else as_path(self.init_from, "--init-from")
        if out and start and out.resolve() == start.resolve():
            raise ValueError("--init-from starts a new run, so give that an --out of its own.")

    @property
    def validates(self) -> bool:
        asked = (self.validation, self.validation_fraction, self.validate_every, self.patience)
        return any(asked)

    def steering(self) -> dict[str, object]:
        """The settings that a resumed run must share with its start, by flag."""
        chosen: dict[str, object] = {"init_from": "given" if self.init_from else None}
        chosen |= {name: getattr(self, name) for name in _STEERING} | asdict(self.columns)
        chosen["item_vectors"] = "given" if self.item_vectors else None  # it may have moved
        least = MIN_COUNT if self.task == RANKING else 1
        for name, default in {"transform": "log", "min_count": least}.items():
            chosen[name] = chosen[name] or default
        if self.decay != "none" and not self.decay_steps:
            chosen["epochs"] = self.epochs  # the decay ends with them
        return {flag(name): value for name, value in chosen.items()}


def task_of(config: dict[str, Any]) -> str:
    if (task := config.get("task", RANKING)) not in TASKS:
        raise ValueError(
            f"The model's task is {task!r}, and this tpurec knows {' and '.join(TASKS)}. If a "
            "later release made it, upgrade tpurec."
        )
    return task


def check_task(config: dict[str, Any], task: str, path: object, advice: str) -> None:
    if task_of(config) != task:
        raise ValueError(f"The model in {path} is of --task {task_of(config)}. {advice}")


def check_precision(precision: str | None) -> None:
    if precision not in (None, *PRECISIONS):
        raise ValueError(f"--precision is {precision!r}; choose one of {', '.join(PRECISIONS)}.")


def flag(name: str) -> str:
    in_file = name in ("options", "decimals")
    return f"{name} in --columns" if in_file else f"--{name.replace('_', '-')}"
