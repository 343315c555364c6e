"""The result of a verification."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from ...compiler.errors import Span
from ...compiler.ir import Node, Value
from ...compiler.version import VERSION

if TYPE_CHECKING:
    from ..data.variants import Data, Variant

Status = Literal["passed", "failed", "inconclusive", "crashed"]


@dataclass(frozen=True)
class Finding:
    """The verdict on one tensor."""

    tensor: str
    node: str | None
    op: str | None
    source: Span | None
    span: tuple[str, ...]
    """The nodes since the last tensors that were known. A fault may be in any of them."""
    status: Status = "passed"
    reason: str | None = None
    cause: str | None = None
    """The wrong convention that the values follow, or the pattern of the wrong ones."""
    cause_kind: str | None = None
    cause_node: str | None = None
    """The node of the span that follows that convention."""
    ranks: tuple[int, ...] = ()
    """With tensor parallelism, the ranks on which it failed."""
    sizes: str = ""
    """The variant of data: its sizes, its kind and its seed."""
    rms_yardsticks: float | None = None
    worst_yardsticks: float | None = None
    relative_error: float | None = None
    """In the L2 norm."""
    allowed_error: float | None = None
    """The relative L2 error at which it would fail."""
    max_error: float | None = None
    cosine: float | None = None
    left_out: int = 0
    """Elements that no kernel promises: rows that slots race for, close calls, and NaN in the golden."""
    at: tuple[int, ...] | None = None
    expected: float | None = None
    actual: float | None = None
    error_map: tuple[str, ...] | None = None
    """Rows of digits: see `error_map.py`. It is made for the HTML report alone."""

    @classmethod
    def about(cls, value: Value, node: Node | None, span: Collection[str]) -> Finding:
        if node is None:
            return cls(value.name, None, None, None, ())
        return cls(value.name, node.name, node.op.name, node.span, tuple(span))

    def failed(self, reason: str) -> Finding:
        return replace(self, status="failed", reason=reason)

    def inconclusive(self, reason: str) -> Finding:
        return replace(self, status="inconclusive", reason=reason)

    def to_dict(self) -> dict[str, Any]:
        entries = {name: value for name, value in _entries(self).items() if name != "error_map"}
        return entries if self.status != "passed" else entries | {"span": entries["span"][-1:]}


@dataclass(frozen=True)
class Advice:
    """The nodes of one line of the spec that half precision serves badly."""

    kind: str
    """`overflow`, `near overflow` or `error`."""
    nodes: tuple[str, ...]
    op: str
    source: Span | None
    figure: float
    """The largest magnitude, or for `error` the share of the outputs' squared error."""
    message: str


@dataclass(frozen=True)
class Extent:
    """The part of a model that was checked."""

    patterns: tuple[str, ...]
    nodes: tuple[str, ...]
    total: int
    """The nodes of the whole model."""

    def __str__(self) -> str:
        patterns = " or ".join(f"'{pattern}'" for pattern in self.patterns)
        return f"Only a part was checked: the {len(self.nodes)} of {self.total} nodes that match {patterns}."


@dataclass
class Result:
    """The verdict on one target, or on one file of tensors."""

    target: str
    device: str | None
    simulated: bool = False
    end_to_end: list[Finding] = field(default_factory=list)
    nodes: list[Finding] = field(default_factory=list)
    gradients: list[Finding] = field(default_factory=list)
    """From the outputs backwards."""
    unjudged: list[str] = field(default_factory=list)
    """The nodes that no conclusive finding in `nodes` covers."""
    missing_outputs: list[str] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    """The tensors that were given to be judged, and that the graph has no name for."""
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    failing: tuple[Data, Variant, Mapping[str, Any] | None] | None = None
    """The data on which it failed first, with the tensors that were judged if they were given. A repro starts there."""

    @property
    def label(self) -> str:
        return f"{self.target} (simulated)" if self.simulated else self.target

    @property
    def status(self) -> Status:
        if self.error is not None:
            return "crashed"
        if any(finding.status == "failed" for finding in (*self.end_to_end, *self.nodes, *self.gradients)):
            return "failed"
        doubtful = any(finding.status == "inconclusive" for finding in self.end_to_end)
        unproven = bool(self.unjudged) or any(finding.status == "inconclusive" for finding in self.nodes)
        no_gradient = self.gradients and all(finding.status == "inconclusive" for finding in self.gradients)
        return "inconclusive" if self.missing_outputs or (doubtful and unproven) or no_gradient else "passed"

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def first_bad(self) -> Finding | None:
        return next((finding for finding in self.nodes if finding.status == "failed"), None)

    @property
    def first_bad_node(self) -> str | None:
        return self.first_bad.node if self.first_bad else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "device": self.device,
            "simulated": self.simulated,
            "passed": self.passed,
            "status": self.status,
            "first_bad_node": self.first_bad_node,
            "first_bad_span": list(self.first_bad.span) if self.first_bad else None,
            "first_bad_ranks": list(self.first_bad.ranks) if self.first_bad else None,
            "cause": self.first_bad.cause if self.first_bad else None,
            "error": self.error,
            "notes": self.notes,
            "missing_outputs": self.missing_outputs,
            "unmatched": self.unmatched,
            "unjudged": self.unjudged,
            "end_to_end": [finding.to_dict() for finding in self.end_to_end],
            "gradients": [finding.to_dict() for finding in self.gradients],
            "nodes": [finding.to_dict() for finding in self.nodes],
        }


@dataclass
class Heading:
    """What the results of a verification and of an audit both start with."""

    name: str
    dtype: str
    data: str
    """Where the weights and the inputs came from."""
    rule: str

    def to_dict(self) -> dict[str, Any]:
        entries = {entry.name: getattr(self, entry.name) for entry in fields(Heading)}
        return {"format": 1, "graphc_version": VERSION, **entries}


@dataclass(repr=False)
class Report(Heading):
    """What `graphc.verify` returns. `passed` and `to_dict()` are public; the other fields may change."""

    results: list[Result] = field(default_factory=list)
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The targets that were not run, each with the reason."""
    notes: list[str] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)
    ranks: int = 1
    part: Extent | None = None
    """None if the whole model was checked."""

    @property
    def subject(self) -> str:
        return f"part of {self.name}" if self.part else self.name

    @property
    def passed(self) -> bool:
        return bool(self.results) and all(result.passed for result in self.results)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "tensor_parallel": self.ranks,
            "passed": self.passed,
            "part": self.part and _entries(self.part),
            "notes": self.notes,
            "advice": [_entries(advice) for advice in self.advice],
            "left_out": [{"target": target, "reason": reason} for target, reason in self.left_out.items()],
            "results": [result.to_dict() for result in self.results],
        }

    def __repr__(self) -> str:
        verdicts = (f"{r.label} {r.status}" + (f" at {r.first_bad_node}" if r.first_bad else "") for r in self.results)
        return f"<graphc.Report {self.subject}: {', '.join(verdicts)}>"


def _entries(record: Finding | Advice | Extent) -> dict[str, Any]:
    return {entry.name: plain(getattr(record, entry.name)) for entry in fields(record)}


def plain(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they go as text."""
    if isinstance(value, Span) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return list(value) if isinstance(value, tuple) else value
