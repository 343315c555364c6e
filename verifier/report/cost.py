"""What quantising cost: the figures, and the words and tables that the terminal and the page both show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class LinearShare:
    nodes: tuple[str, ...]
    """Several if smoothing moved a scale between them. None of them for what the layer's other nodes add."""
    share: float
    """Of the whole output's error, so those of a layer add up to the layer's."""


@dataclass(frozen=True)
class LayerShare:
    name: str
    share: float
    estimated_kl: float
    """If this layer alone were quantised."""
    own_error: float
    """The relative L2 error of its result, on the baseline's input."""
    linears: tuple[LinearShare, ...]


@dataclass(frozen=True)
class Saturation:
    """Of one quantiser with a fixed scale."""

    node: str
    tensor: str
    """The float tensor that it reads."""
    kind: str
    """`activations` or `cache`."""
    clipped: float
    """The share of the values."""
    span: float
    """From the lowest value to the highest, where the whole range of the integers is 1."""


class Listing(NamedTuple):
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]


@dataclass(frozen=True)
class Cost:
    baseline: str
    text: str
    """`prompt` or `built-in passage`."""
    tokens: int
    kl: float
    worst_kl: float
    """From the baseline's distribution of the next token, in nats: the mean over the positions, and the largest."""
    top1_agreement: float
    layers: tuple[LayerShare, ...]
    saturation: tuple[Saturation, ...]
    """Both have the worst first."""
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        first = self.layers[0] if self.layers and self.layers[0].share else None
        most = f", and {first.name} causes the largest share of the error ({_percent(first.share)})" if first else ""
        return (
            f"The quantised model picks the baseline's next token at {round(self.top1_agreement * self.tokens)} of "
            f"{self.tokens} positions{most}."
        )

    def listings(self) -> Iterator[Listing]:
        """Each has its worst row first."""
        figures = (str(self.tokens), f"{self.kl:.3g}", f"{self.worst_kl:.3g}", _percent(self.top1_agreement))
        headings = ("baseline", "text", "tokens", "mean KL", "largest KL", "top-1 agreement")
        yield Listing(headings, [(self.baseline, self.text, *figures)])
        if self.layers:
            yield Listing(
                ("layer", "share of the error", "KL alone (estimate)", "own rel. L2"),
                [(x.name, _percent(x.share), f"{x.estimated_kl:.2g}", f"{x.own_error:.1e}") for x in self.layers],
            )
            linears = [(each, layer.name) for layer in self.layers for each in layer.linears]
            linears.sort(key=lambda pair: -pair[0].share)
            rows: list[tuple[str, ...]] = [(_label(each.nodes, layer), _percent(each.share)) for each, layer in linears]
            yield Listing(("linear or cache", "share of the error"), rows)
        if self.saturation:
            yield Listing(
                ("static quantiser", "kind", "input tensor", "clipped", "range / int8 range"),
                [(x.node, x.kind, x.tensor, _percent(x.clipped), f"{x.span:.3g}") for x in self.saturation],
            )

    def remarks(self) -> list[str]:
        found = ["KL divergence is in nats. These figures do not affect the verdict."]
        if any(len(each.nodes) > 1 for layer in self.layers for each in layer.linears):
            found.append("Nodes share a row where their errors cancel, as when smoothing moved a scale between them.")
        if self.saturation:
            clipping = sum(each.clipped > 0 for each in self.saturation)
            found.append(
                f"{clipping} of {len(self.saturation)} static quantisers clip values. "
                "A range far above the int8 range means that the scale is too small."
            )
        else:
            found.append("No quantiser has a static scale, so no activation saturates.")
        return [*found, *self.notes]


def _label(nodes: Sequence[str], layer: str) -> str:
    if not nodes:
        return f"the rest of {layer}"
    return " + ".join([nodes[0], *(name.removeprefix(f"{layer}.") for name in nodes[1:])])


def _percent(share: float) -> str:
    return f"{100 * share:.1f}%" if share >= 0.001 else f"{100 * share:.1g}%" if share >= 1e-6 else "0%"
