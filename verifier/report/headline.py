"""How much a verdict shows, as figures and as the sentences that every kind of report starts with."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

MOST_DRIFT = 0.05
"""A run that passes with a larger relative error end to end is right, and may still be of no use."""
NOTABLE_LEFT_OUT = 0.05


class Error(NamedTuple):
    """A relative L2 error of one tensor, in one variant of data."""

    size: float
    tensor: str
    variant: str = ""


@dataclass(frozen=True)
class Headline:
    nodes: int
    """Those that were to be judged, without any that no result depends on."""
    alone: int
    """Those that were judged from their own operands, and in no span with others."""
    unjudged: int
    """Those that the node-by-node stage ran without judging, even in a span."""
    hidden_at_node: Error | None
    hidden_end_to_end: Error | None
    """The largest error that each stage would have passed. None if it passed no tensor."""
    left_out: Error | None
    """The largest share of a passed tensor that could not be judged, if it is at least NOTABLE_LEFT_OUT."""
    matched: int
    unmatched: int
    """The tensors of a dump, apart from its inputs and weights."""
    doubtful: int
    """The tensors of the graph whose match in a dump is doubtful."""
    sampled: tuple[str, ...]
    """What the golden had to draw at random, for a dump that did not pass: "weights", "inputs" or both."""
    drift: Error | None
    """The largest error end to end of a run that passed, if it is above MOST_DRIFT."""
    dtype: str
    by_yardstick: bool
    """False if the user gave a tolerance, which says nothing of what honest rounding explains."""

    @property
    def mostly_unmatched(self) -> bool:
        return self.unmatched > self.matched

    @property
    def names_in_doubt(self) -> bool:
        """A dump of every function call is mostly unmatched too, but it lets most nodes be judged alone."""
        return self.mostly_unmatched and 2 * self.alone <= self.nodes

    @property
    def dtype_too_narrow(self) -> bool:
        return self.drift is not None and self.by_yardstick

    @property
    def warnings(self) -> list[str]:
        """A few words for each reason not to take the verdict at face value."""
        found = ["most tensors unmatched"] * self.names_in_doubt + ["doubtful matches"] * bool(self.doubtful)
        if self.left_out and self.left_out.size >= 0.5:
            found.append(f"{percent(self.left_out.size)} of a tensor not judged")
        return [*found, f"but off by {percent(self.drift.size)}"] if self.drift else found

    def sentences(self) -> Iterator[str]:
        for kind in self.sampled:
            yield f"No {kind} were given, so the golden used random {kind}. If the run used others, give --{kind}."
        if self.drift:
            yield self._of_drift(self.drift)
        if self.mostly_unmatched:
            yield (
                f"Most of the dump matched nothing in the graph, and was not judged: {self.unmatched} of its "
                f"{self.unmatched + self.matched} tensors, apart from inputs and weights."
            ) + " Use --rename to map the dump's names to the graph's." * self.names_in_doubt
        if self.doubtful:
            yield f"{self.doubtful} tensor(s) have a doubtful match in the dump, and were not judged."
        if self.left_out:
            yield (
                f"{percent(self.left_out.size)} of '{self.left_out.tensor}' could not be judged. Those elements are "
                "NaN, depend on a near tie, or are lost in rounding."
            )
        if self.nodes:
            share = 100 * self.alone // self.nodes  # rounded down, so that 100% means every node
            rest = f" The node-by-node stage could not judge {self.unjudged} node(s)." * bool(self.unjudged)
            yield f"{self.alone} of {self.nodes} nodes ({share}%) were judged alone.{rest}"
        stages = (("node by node", self.hidden_at_node), ("end to end", self.hidden_end_to_end))
        if hidden := [
            f"{_amount(error)} {stage}" + f" ('{error.tensor}')" * bool(error.size) for stage, error in stages if error
        ]:
            yield f"The largest relative error that would still pass: {', '.join(hidden)}."

    def _of_drift(self, drift: Error) -> str:
        off = f"'{drift.tensor}' is off by {percent(drift.size)} end to end" + f" with {drift.variant}" * bool(
            drift.variant
        )
        if not self.by_yardstick:
            return f"The run is within the given tolerance, but {off}."
        right = "Every kernel is right" if self.alone == self.nodes else "No kernel was found wrong"
        return f"{right}, but {self.dtype} is not precise enough for this model on this data: {off}."


def _amount(error: Error) -> str:
    return "none" if not error.size else percent(error.size) if error.size < 1 else "100% or more"


def percent(share: float) -> str:
    """Two digits. A share that would need many zeros is a plain number, as 2.4e-07."""
    return f"{share:.1e}" if not 1e-4 <= share < 10 else f"{float(f'{100 * share:.2g}'):g}%"
