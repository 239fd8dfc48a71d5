"""Tells whether two jobs are the same one."""

import json
from typing import Any


def check_same_job(refusal: str, saved: dict[str, Any], now: dict[str, Any]) -> None:
    """Raise if `settings` or `data` differ. The message begins with `refusal`."""
    before, after = json.loads(json.dumps([saved["settings"], now["settings"]]))
    changes = [
        f"{flag} was {_shown(was)} and is now {_shown(after.get(flag))}"
        for flag, was in before.items()
        if after.get(flag) != was
    ]
    for role in saved["data"] | now["data"]:
        changes += _data_changes(role, saved["data"].get(role), now["data"].get(role))
    if changes:
        listed = "; ".join(list(dict.fromkeys(changes))[:5])
        raise ValueError(f"{refusal}: {listed}. Give the same flags and data.")


def _shown(value: Any) -> str:
    return "not given" if value is None else json.dumps(value)[:200]


def _data_changes(role: str, was: Any, now: Any) -> list[str]:
    if was is None or now is None:
        return [f"it had {'no ' if was is None else ''}{role} rows"]
    for old, new in zip(was["files"], now["files"], strict=False):
        if old[1:] != new[1:]:
            return [f"the data in {new[0]} is not what it read from {old[0]}"]
    if len(was["files"]) != len(now["files"]):
        return [f"its {role} data had {len(was['files'])} file(s), not {len(now['files'])}"]
    if was["rows"] != now["rows"]:
        counts = [f"{stop - start:,}" for start, stop in (was["rows"], now["rows"])]
        return [f"it had {counts[0]} {role} rows, not {counts[1]}, so a --*-fraction differs"]
    return []
