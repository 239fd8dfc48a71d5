"""How a job reads its files, which its run keeps so that later ones are read alike."""

from dataclasses import asdict, dataclass
from typing import Any

from tpurec.planners.files.dialects import NO_HINTS, Hints
from tpurec.training.inputs.files.libsvm import Layout


@dataclass(frozen=True)
class Reading:
    """What settles the rows and columns of some files, beside their bytes.

    Args:
        layout: that of libsvm lines, once it has been learned.
        is_lexical: files are sorted as release 0.1 sorted them, with day_10 before day_2.
        is_unchecked: as in that release, dead files, repeated headers and stray quotes are not
            looked for. Its runs can resume only on the very rows that they had.
    """

    hints: Hints = NO_HINTS
    layout: Layout | None = None
    is_lexical: bool = False
    is_unchecked: bool = False

    @classmethod
    def of(
        cls,
        separator: str | None,
        header: bool | None,
        run: dict[str, Any] | None = None,
        resumes: bool = False,
    ) -> "Reading":
        """By the flags, and where they are `None` as the `run` of a run.json read its files."""
        given = Hints.from_flags(separator, header)
        if run is None:
            return cls(given)
        is_old, saved = "reading" not in run, run.get("reading", {"hints": {"first_rules": True}})
        flags = {"separator": given.separator, "header": given.header}
        hints = Hints(
            **saved["hints"] | {key: own for key, own in flags.items() if own is not None}
        )
        layout = Layout(**saved["layout"]) if saved.get("layout") else None
        return cls(hints, layout, is_old, is_old and resumes)

    def to_json(self) -> dict[str, object]:
        return {"hints": asdict(self.hints), "layout": self.layout and self.layout._asdict()}

    def flags(self) -> dict[str, object]:
        return {"--separator": self.hints.separator, "--header": self.hints.header}


INFERRED = Reading()
