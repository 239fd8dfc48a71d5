"""`tpurec train`, `tpurec predict` and `tpurec recommend`."""

import json
import signal
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.models import OptionInfo

from tpurec.cli.flags import (
    MAX_COUNT,
    Devices,
    Header,
    Json,
    MoreData,
    Precision,
    Separator,
    data_files,
    on_all_hosts,
    request_devices,
    show,
    track,
)
from tpurec.compat.loggers import quiet_torchrec
from tpurec.planners.spec.plans import Plan
from tpurec.training.notes import Stopped, say

_METRICS = {
    "auc": "AUC",
    "gauc": "AUC by group",
    "logloss": "log loss",
    "normalized_entropy": "normalized entropy",
    "calibration": "calibration",
}
_ONLY_IN_RESULT_FILE = ("calibration", "model_step", "idle_share")


def _in(panel: str) -> Callable[..., OptionInfo]:
    def option(help: str, metavar: str | None = None, *names: str) -> OptionInfo:
        return Option(*names, help=help, metavar=metavar, rich_help_panel=panel)

    return option


_data, _columns, _loop, _run = map(_in, ("Data", "Columns", "Training", "The run's folder"))
_events, _semantic = map(_in, ("The next item", "Semantic ids"))
_Files = list[str] | None
_Text = str | None
_Count = int | None
_Number = float | None


def train(
    more_data: MoreData = None,
    data: Annotated[
        _Files, _data("Files, folders, globs or URIs. Default: a generated log.", "FILE...")
    ] = None,
    model: Annotated[
        _Text,
        _loop(
            "dlrm (default), dcn, deepfm, mmoe or module:function. For the next item: sasrec "
            "(default), hstu or semantic."
        ),
    ] = None,
    epochs: Annotated[_Count, _loop("Passes over the data. Default: 1; next item: 200.")] = None,
    max_steps: Annotated[_Count, _loop("Stop after this step of the run.")] = None,
    batch_size: Annotated[int, _loop("Rows or histories a step, over all devices.")] = 128,
    test: Annotated[_Files, _data("Score on these.", "FILE...")] = None,
    test_fraction: Annotated[_Number, _data("Or on this last share of rows. Default: 0.2.")] = None,
    devices: Devices = None,
    plan: Annotated[Path | None, _loop("Place tables by this plan.", "FILE")] = None,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="For weights and shuffling.")] = 0,
    as_json: Json = False,
    validation: Annotated[_Files, _data("Validate on these.", "FILE...")] = None,
    validation_fraction: Annotated[_Number, _data("Or on this share of the training rows.")] = None,
    streams: Annotated[_Count, _data("Parts read side by side. Default: 8.")] = None,
    shuffle_rows: Annotated[_Count, _data("Rows shuffled at a time. Default: 262,144.")] = None,
    label: Annotated[
        list[str] | None, _columns('A column of 0 and 1, or "rating>=4". Repeat for more.', "COL")
    ] = None,
    group_by: Annotated[_Text, _columns("Also report the AUC within its groups.", "COL")] = None,
    dense: Annotated[_Text, _columns("The numeric features, as a comma list.", "COLS")] = None,
    sparse: Annotated[_Text, _columns("The categorical features and lists.", "COLS")] = None,
    ignore: Annotated[_Text, _columns("Columns to leave out.", "COLS")] = None,
    weight: Annotated[_Text, _columns("The samples' weights.", "COL")] = None,
    transform: Annotated[_Text, _columns("Of dense columns: log, standard or none.")] = None,
    hash_buckets: Annotated[_Count, _columns("Hash values into tables of so many rows.")] = None,
    min_count: Annotated[
        _Count, _columns("Rarer values get no row. Default: 5; next item: 1.")
    ] = None,
    columns: Annotated[Path | None, _columns("These settings in JSON or YAML.", "FILE")] = None,
    embedding_dim: Annotated[
        _Count, _loop("The tables' width. Default: 16; next item: 64; semantic: 128.")
    ] = None,
    learning_rate: Annotated[_Number, _loop("Of the dense layers. Default: 0.002.")] = None,
    table_learning_rate: Annotated[_Number, _loop("Of the tables. Default: 0.05.")] = None,
    warmup_steps: Annotated[int, _loop("The learning rates rise for so long.")] = 0,
    decay: Annotated[str, _loop("How they then fall: none, linear or cosine.")] = "none",
    decay_steps: Annotated[_Count, _loop("They reach 0 here. Default: with the epochs.")] = None,
    validate_every: Annotated[_Count, _loop("Default: five times an epoch.", "STEPS")] = None,
    patience: Annotated[_Count, _loop("Stop after so many validations without gain.")] = None,
    out: Annotated[_Text, _run("For the model, checkpoints, logs and curves.", "DIR|gs://")] = None,
    checkpoint_every: Annotated[_Count, _run("Save in the background so often.", "STEPS")] = None,
    keep_checkpoints: Annotated[_Count, _run("Keep the last so many. Default: 2.")] = None,
    resume: Annotated[bool, _run("Go on from the last checkpoint.", None, "--resume")] = False,
    overwrite: Annotated[bool, _run("Replace the run there.", None, "--overwrite")] = False,
    init_from: Annotated[
        _Text, _run("Start from that run's model and vocabularies.", "RUN")
    ] = None,
    evict_after: Annotated[_Count, _run("Free the rows of values unseen so long.", "RUNS")] = None,
    profile: Annotated[bool, _run("Trace five steps.", None, "--profile")] = False,
    precision: Precision = None,
    separator: Separator = None,
    header: Header = None,
    task: Annotated[str, _loop("ranking, on clicks, or next-item, on events.")] = "ranking",
    user: Annotated[_Text, _events("The users' ids.", "COL")] = None,
    item: Annotated[_Text, _events("The items' ids.", "COL")] = None,
    time: Annotated[_Text, _events("The events' times. Default: the files' order.", "COL")] = None,
    max_history: Annotated[_Count, _events("Events that the model reads. Default: 50.")] = None,
    layers: Annotated[_Count, _events("Blocks of attention. Default: 2.")] = None,
    dropout: Annotated[_Number, _events("Default: 0.5; semantic: 0.2.")] = None,
    negatives: Annotated[
        _Count, _events("Items sampled for the softmax, or 0 for all. Default: by their number.")
    ] = None,
    item_vectors: Annotated[
        _Text, _semantic("The items' vectors. Default: SASRec learns them first.", "FILE|RUN")
    ] = None,
    codebook_size: Annotated[_Count, _semantic("Values of a code. Default: by the items.")] = None,
    beams: Annotated[_Count, _semantic("The least width of a search. Default: 20.")] = None,
) -> None:
    """Train a model in one compiled step, and report its metrics on held-out data."""
    flags = dict(locals())
    request_devices(devices)
    from tpurec.training.inputs.columns.choices import Choices, read_choices
    from tpurec.training.job import run_job
    from tpurec.training.settings import MODELS, SEQUENTIAL_MODELS, JobSettings

    flags |= {
        "model": model.lower() if model and model.lower() in MODELS + SEQUENTIAL_MODELS else model,
        "task": task.lower().replace("_", "-"),
        "columns": read_choices(columns, **_given(flags, Choices)),
        "plan": Plan.load(plan) if plan else None,
        "data": data_files(data, more_data),
        "test": tuple(test or ()),
        "validation": tuple(validation or ()),
        "decay": decay.lower(),
        "precision": precision and precision.lower(),
    }
    settings = JobSettings(**_given(flags, JobSettings))
    with on_all_hosts(always=True):
        quiet_torchrec()
        try:
            result = run_job(settings, track)
        except Stopped as stopped:
            say(str(stopped))
            sys.exit(128 + signal.SIGTERM)
    shown = {name: value for name, value in result.items() if name not in _ONLY_IN_RESULT_FILE}
    if as_json:
        say(_format(result))
    show(json.dumps(shown) if as_json else _format(result))


def _given(flags: dict[str, object], settings: type) -> dict[str, Any]:
    """The flags that were given for a dataclass, whose fields have their names."""
    names = [field.name for field in fields(settings)]
    return {name: flags[name] for name in names if flags.get(name) is not None}


def _format(result: dict[str, Any]) -> str:
    is_ranking = "train_rows" in result
    data = f"{result['train_rows']:,} rows" if is_ranking else f"{result['users']:,} users"
    lines = [
        f"Trained for {result['steps']:,} steps on {data} and {result['devices']} device(s), at "
        f"{result['samples_per_second']:,.0f} samples a second.",
    ]
    if result["idle_share"] is not None:
        lines.append(f"The devices waited for the host {result['idle_share']:.0%} of the time.")
    return "\n".join(lines + (_click_metrics if is_ranking else _next_item_metrics)(result))


def _next_item_metrics(result: dict[str, Any]) -> list[str]:
    lines = [f"On the last item of {result['test_users']:,} users:", f"{'model':>17}  most popular"]
    lines += [
        f"  {name.upper():<9}{result[name]:.4f}  {popular:.4f}"
        for name, popular in result["popular"].items()
    ]
    if unseen := result["unseen_test_items"]:
        lines.append(f"{unseen:,} of those items have no row, and count as misses.")
    return lines


def _click_metrics(result: dict[str, Any]) -> list[str]:
    lines = [f"On {result['test_rows']:,} test rows:"]
    for label, metrics in result.get("tasks", {"": result}).items():
        lines += [f" {label}"] * bool(label)
        for key in filter(metrics.__contains__, _METRICS):
            alike = "all labels are alike" + " within each group" * (key == "gauc")
            value = f"undefined, as {alike}" if metrics[key] is None else f"{metrics[key]:.4f}"
            lines.append(f"  {_METRICS[key]:<19}{value}")
    return lines


def predict(
    directory: Annotated[str, Argument(metavar="DIR", help="The --out folder of tpurec train.")],
    data: Annotated[
        list[str], Option(metavar="FILE...", help="Files, folders, globs or URIs to predict for.")
    ],
    output: Annotated[str, Option("--output", "-o", metavar="OUT.csv")],
    more_data: MoreData = None,
    batch_size: Annotated[
        int, Option(min=1, max=MAX_COUNT, help="Rows a step, over all devices.")
    ] = 1024,
    devices: Devices = None,
    precision: Precision = None,
    separator: Separator = None,
    header: Header = None,
    keep: Annotated[str, Option(metavar="COLS", help="Copy these columns to the output.")] = "",
    verbatim: Annotated[
        bool, Option("--verbatim", help="Put no ' before kept cells that look like formulas.")
    ] = False,
) -> None:
    """Write each row's probability of each label, in order."""
    request_devices(devices)
    from tpurec.training.prediction import predict_files

    files, precision = data_files(data, more_data), precision and precision.lower()
    kept = [name for name in keep.split(",") if name.strip()]
    if verbatim and not kept:
        raise ValueError("--verbatim is for the columns of --keep. Name some, or leave it out.")
    with on_all_hosts():
        rows = predict_files(
            directory,
            files,
            output,
            batch_size,
            devices,
            track,
            precision,
            separator,
            header,
            kept,
            verbatim,
        )
    show(f"Wrote {rows:,} probabilities to {output}.", err=True)


def recommend(
    directory: Annotated[str, Argument(metavar="RUN", help="A run of --task next-item.")],
    data: Annotated[
        list[str], Option(metavar="FILE...", help="Files, folders, globs or URIs of events.")
    ],
    output: Annotated[str, Option("--output", "-o", metavar="OUT.csv")],
    more_data: MoreData = None,
    k: Annotated[int, Option("-k", help="Items for each user.")] = 10,
    user: Annotated[_Text, Option(metavar="COL", help="Default: as in training.")] = None,
    item: Annotated[_Text, Option(metavar="COL", help="Default: as in training.")] = None,
    time: Annotated[_Text, Option(metavar="COL", help='As in training, or "" for none.')] = None,
    devices: Devices = None,
    precision: Precision = None,
    separator: Separator = None,
    header: Header = None,
    verbatim: Annotated[
        bool, Option("--verbatim", help="Put no ' before ids that look like formulas.")
    ] = False,
) -> None:
    """Write each user's best next items, leaving out those in the history."""
    request_devices(devices)
    from tpurec.training.recommendation import recommend_files

    files, precision = data_files(data, more_data), precision and precision.lower()
    with on_all_hosts():
        users = recommend_files(
            directory,
            files,
            output,
            k,
            track,
            user=user,
            item=item,
            time=time,
            devices=devices,
            precision=precision,
            separator=separator,
            header=header,
            verbatim=verbatim,
        )
    show(f"Wrote the next items of {users:,} users to {output}.", err=True)
