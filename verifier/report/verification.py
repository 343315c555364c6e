"""The result of a verification."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ... import specs
from ...compiler.errors import Span
from ...compiler.ir import Graph, Node, Value
from ...compiler.version import VERSION
from .cost import Cost
from .headline import MOST_DRIFT, NOTABLE_LEFT_OUT, Error, Headline
from .matches import Doubt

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
    """Elements that no kernel promises: rows that slots race for, close calls, NaN, and rows that rounding hides."""
    left_out_share: float = 0.0
    at: tuple[int, ...] | None = None
    expected: float | None = None
    actual: float | None = None
    error_map: tuple[str, ...] | None = None
    """Rows of digits: see `error_map.py`. It is made for the HTML report alone."""
    step: str | None = None
    """The name of its step, if the result has steps."""
    dump_path: str | None = None
    """Where the tensor is in a dump that has other names than the graph."""
    first_pass: bool = False
    """Whether the golden that judged it was computed in float32, wholly or in part, and not in float64."""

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
class Advised:
    """The data that the advice on precision is about."""

    data: Data
    traced: Variant | None
    """The variant on which the error is traced to its sources. None if every one is too large."""
    memory: int
    """For the activations that the tracing holds at once."""


@dataclass(frozen=True)
class Remedy:
    """What to do about an overflow or a drift."""

    problem: str
    """`overflow` or `drift`."""
    message: str
    option: str | None = None
    """As it is typed in a shell. None if none was found."""
    precision: Mapping[str, str] | None = None
    """The same as the argument `precision` of the Python functions."""
    nodes: tuple[str, ...] = ()
    error: float | None = None
    """The relative error that the golden's roundings leave with it."""

    def __str__(self) -> str:
        """The option comes last and alone on its line, to be copied."""
        return f"{self.message}\n  {self.option}" if self.option else self.message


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


@dataclass(frozen=True)
class Scope:
    """What a result was to show."""

    nodes: Mapping[str, Node] = field(default_factory=dict, repr=False)
    """Every node of the model."""
    to_judge: frozenset[str] = frozenset()
    """The nodes of the part, or else those that an output or the state depends on."""
    dtype: str = ""
    """The float dtype that most of them compute in."""
    by_yardstick: bool = True


@dataclass
class Step:
    """One call of a model on a prompt, or one of its specs on sample data."""

    name: str
    spec: str
    result: Result
    positions: range | None = None
    """Of the tokens that it reads."""
    token: int | None = None
    golden_token: int | None = None
    """The most likely next token: the target's, and that of the golden, which keeps its own caches."""
    drift: float | None = None
    """The relative L2 distance between the logits that those two come from."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "spec": self.spec,
            "status": self.result.status,
            "first_bad_node": self.result.first_bad_node,
            "positions": self.positions and [self.positions[0], self.positions[-1]],
            "token": self.token,
            "golden_token": self.golden_token,
            "drift": plain(self.drift),
        }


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
    matched: list[str] = field(default_factory=list)
    """The tensors that were given to be judged, and that the graph computes."""
    sampled: list[str] = field(default_factory=list)
    """For a dump: "weights" and "inputs", if the user did not give them."""
    scope: Scope = field(default_factory=Scope)
    steps: list[Step] = field(default_factory=list)
    """If there are any, the findings above are theirs, in order."""
    dump_paths: Mapping[str, str] = field(default_factory=dict)
    """Of each tensor that was matched without its name."""
    doubts: list[Doubt] = field(default_factory=list)
    """A wrong tensor may be among these, so they allow no pass, unless it `passes_by_name`."""
    passes_by_name: bool = False

    @property
    def label(self) -> str:
        return f"{self.target} (simulated)" if self.simulated else self.target

    @property
    def status(self) -> Status:
        if self.error is not None:
            return "crashed"
        if any(finding.status == "failed" for finding in (*self.end_to_end, *self.nodes, *self.gradients)):
            return "failed"
        if self.steps:
            return "passed" if all(step.result.passed for step in self.steps) else "inconclusive"
        if self.doubts and not self.passes_by_name:
            return "inconclusive"
        doubtful = any(finding.status == "inconclusive" for finding in self.end_to_end)
        unproven = bool(self.unjudged) or any(finding.status == "inconclusive" for finding in self.nodes)
        no_gradient = self.gradients and all(finding.status == "inconclusive" for finding in self.gradients)
        return "inconclusive" if self.missing_outputs or (doubtful and unproven) or no_gradient else "passed"

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def first_bad_step(self) -> Step | None:
        return next((step for step in self.steps if step.result.status in ("failed", "crashed")), None)

    @property
    def first_bad(self) -> Finding | None:
        if step := self.first_bad_step:
            return step.result.first_bad
        return next((finding for finding in self.nodes if finding.status == "failed"), None)

    @property
    def first_bad_node(self) -> str | None:
        return self.first_bad.node if self.first_bad else None

    def cause_of(self, finding: Finding | None) -> Node | None:
        """The node whose known mistake gives the values of that finding. It may be any node of the span."""
        return self.scope.nodes.get(finding.cause_node) if finding and finding.cause_node else None

    @property
    def blamed(self) -> str | None:
        """The node to look at first: the one where the cause was found, and else the first bad node."""
        return (self.first_bad.cause_node or self.first_bad.node) if self.first_bad else None

    @property
    def headline(self) -> Headline:
        spans = [finding.span for finding in self.nodes if finding.status != "inconclusive"]
        alone = {span[0] for span in spans if len(span) == 1}.difference(*(span for span in spans if len(span) > 1))
        errors = (Error(f.relative_error, f.tensor, f.sizes) for f in self.end_to_end if f.relative_error is not None)
        drift = max(errors, default=None)
        return Headline(
            nodes=len(self.scope.to_judge),
            alone=len(alone & self.scope.to_judge),
            unjudged=len(self.scope.to_judge.intersection(self.unjudged)) if self.nodes else 0,
            hidden_at_node=_could_hide(self.nodes),
            hidden_end_to_end=_could_hide(self.end_to_end),
            left_out=_most_left_out([*self.end_to_end, *self.nodes]),
            matched=len(self.matched),
            unmatched=len(self.unmatched),
            doubtful=len(self.doubts),
            sampled=() if self.passed else tuple(self.sampled),
            drift=drift if self.passed and drift and drift.size > MOST_DRIFT else None,
            dtype=self.scope.dtype,
            by_yardstick=self.scope.by_yardstick,
        )

    @property
    def verdict(self) -> str:
        """The status, and where the cause of a failure is."""
        status = f"{step.result.status} in {step.name}" if (step := self.first_bad_step) else self.status
        verdict = f"{status}."
        if bad := self.first_bad:
            node = self.cause_of(bad) or self.scope.nodes.get(str(bad.node))
            place = f" ({short_place(node.span)})" if node and node.span and node.span.line else ""
            seen = f", seen at '{bad.node}'" if self.blamed != bad.node else ""
            verdict = f"{status} at '{self.blamed}'{place}{seen}: {bad.cause or bad.reason}."
            verdict += f" The wrong tensor is {bad.dump_path} in the dump." * bool(bad.dump_path)
        return verdict

    @property
    def summary(self) -> str:
        """The verdict, and how much it shows."""
        return " ".join([self.verdict, *(self.headline.sentences() if self.error is None else ())])

    def to_dict(self) -> dict[str, Any]:
        headline, cause = self.headline, self.cause_of(self.first_bad)
        hidden = {"node_by_node": headline.hidden_at_node, "end_to_end": headline.hidden_end_to_end}
        return {
            "target": self.target,
            "device": self.device,
            "simulated": self.simulated,
            "passed": self.passed,
            "status": self.status,
            "summary": self.summary,
            "cause_node": self.first_bad.cause_node if self.first_bad else None,
            "cause_source": plain(cause and cause.span),
            "first_bad_node": self.first_bad_node,
            "first_bad_step": self.first_bad_step and self.first_bad_step.name,
            "steps": [step.to_dict() for step in self.steps],
            "first_bad_span": list(self.first_bad.span) if self.first_bad else None,
            "first_bad_ranks": list(self.first_bad.ranks) if self.first_bad else None,
            "cause": self.first_bad.cause if self.first_bad else None,
            "judged_alone": {
                "nodes": headline.alone,
                "total": headline.nodes,
                "share": headline.alone / headline.nodes if headline.nodes else None,
            },
            "could_hide": {key: e and {"error": plain(e.size), "tensor": e.tensor} for key, e in hidden.items()},
            "mostly_unmatched": headline.mostly_unmatched,
            "dtype_too_narrow": headline.dtype_too_narrow,
            "error": self.error,
            "notes": self.notes,
            "missing_outputs": self.missing_outputs,
            "unmatched": self.unmatched,
            "dump_paths": dict(self.dump_paths),
            "doubtful_matches": [_entries(doubt) for doubt in self.doubts],
            "unjudged": self.unjudged,
            "end_to_end": [finding.to_dict() for finding in self.end_to_end],
            "gradients": [finding.to_dict() for finding in self.gradients],
            "nodes": [finding.to_dict() for finding in self.nodes],
        }


def _could_hide(findings: Sequence[Finding]) -> Error | None:
    """The largest allowed error among the tensors that did not fail. To hide, a fault must pass in every variant.

    It may be in one step alone, so each step counts by itself.
    """
    failed = {finding.tensor for finding in findings if finding.status == "failed"}
    strictest: dict[tuple[str, str | None], float] = {}
    for finding in (finding for finding in findings if finding.tensor not in failed):
        allowed = finding.allowed_error or (0.0 if finding.status == "passed" else math.inf)
        allowed = max(allowed, finding.relative_error or 0)
        key = finding.tensor, finding.step
        strictest[key] = min(allowed, strictest.get(key, math.inf))
    return max((Error(size, tensor) for (tensor, _), size in strictest.items()), default=None)


def _most_left_out(findings: Sequence[Finding]) -> Error | None:
    passed = (Error(f.left_out_share, f.tensor) for f in findings if f.status == "passed")
    return max((each for each in passed if each.size >= NOTABLE_LEFT_OUT), default=None)


def short_place(source: Span) -> str:
    """A shipped spec goes by its name alone."""
    shipped = Path(specs.__file__).parent
    return str(Path(str(source)).relative_to(shipped) if Path(source.file).is_relative_to(shipped) else source)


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
    """What `graphc.verify` returns. `passed`, `to_dict()` and `str()` are public; the other fields may change."""

    results: list[Result] = field(default_factory=list)
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The targets that were not run, each with the reason."""
    notes: list[str] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)
    remedy: Remedy | None = None
    """None if nothing needs mending."""
    advised_on: Advised | None = None
    postponed: Sequence[tuple[Graph, Report]] = ()
    """Each graph with its own report, until `with_advice` has traced its error and sought a remedy."""
    ranks: int = 1
    part: Extent | None = None
    """None if the whole model was checked."""
    drawn: Graph | None = None
    """What the page shows, if the results are about several specs."""
    cost: Cost | None = None
    """What quantising cost, if a baseline was given. It is no part of the verdict."""

    @property
    def subject(self) -> str:
        return f"part of {self.name}" if self.part else self.name

    @property
    def title(self) -> str:
        ranks = f", on {self.ranks} ranks" if self.ranks > 1 else ""
        return f"{self.subject}, {self.dtype}{ranks}: {self.data}"

    @property
    def passed(self) -> bool:
        return bool(self.results) and all(result.passed for result in self.results)

    @property
    def has_first_pass(self) -> bool:
        return any(finding.first_pass for result in self.results for finding in (*result.end_to_end, *result.nodes))

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "tensor_parallel": self.ranks,
            "passed": self.passed,
            "part": self.part and _entries(self.part),
            "notes": self.notes,
            "advice": [_entries(advice) for advice in self.advice],
            "remedy": self.remedy and _entries(self.remedy),
            "left_out": [{"target": target, "reason": reason} for target, reason in self.left_out.items()],
            "results": [result.to_dict() for result in self.results],
            "cost": self.cost and {"summary": str(self.cost), **_entries(self.cost)},
        }

    def __str__(self) -> str:
        lines = [self.title, *(f"{result.label}: {result.summary}" for result in self.results)]
        return "\n".join([*lines, *(str(each) for each in (self.remedy, self.cost) if each)])

    def __repr__(self) -> str:
        verdicts = (
            f"{r.label} {r.status}"
            + (f" in {r.first_bad_step.name}" if r.first_bad_step else "")
            + (f" at {r.blamed}" if r.first_bad else "")
            + "".join(f" ({warning})" for warning in r.headline.warnings)
            for r in self.results
        )
        return f"<graphc.Report {self.subject}: {', '.join(verdicts)}>"


def _entries(record: Any) -> dict[str, Any]:
    return {entry.name: plain(getattr(record, entry.name)) for entry in fields(record)}


def plain(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they go as text."""
    if isinstance(value, Span) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if isinstance(value, tuple):
        return [_entries(item) if is_dataclass(item) else item for item in value]
    return value
