"""What an op expects of an operand. Roles shape the sample data, and the integer ones are checked at run time."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...dims import Size


class Role:
    """The base of all roles."""


@dataclass(frozen=True)
class Around(Role):
    """Floats of about this mean and spread."""

    mean: float
    deviation: float


@dataclass(frozen=True)
class Between(Role):
    """Numbers in this range, outside which the op is undefined or dull."""

    low: float
    high: float


@dataclass(frozen=True)
class Variance(Between):
    """The square of an activation's size."""


@dataclass(frozen=True)
class Repeats(Role):
    """A few whole values, so that elements are often equal."""


@dataclass(frozen=True)
class Factor(Role):
    """One side of a sum of `terms` products."""

    terms: Size


@dataclass(frozen=True)
class Codes(Role):
    """The whole numbers that a quantised tensor stores, from `low` to `high` and with both."""

    low: int
    high: int

    @property
    def rms(self) -> float:
        return float(((self.high - self.low + 1) ** 2 / 12 + (self.low + self.high) ** 2 / 4) ** 0.5)


@dataclass(frozen=True)
class Step(Role):
    """The positive scale of a quantised activation: its RMS over `count`."""

    count: float
    of: int | None = 0
    """The operand that is the activation. With None its RMS is 1."""


@dataclass(frozen=True)
class WeightStep(Role):
    """The positive scale of a quantised weight, which keeps a sum of `terms` products near 1."""

    terms: Size
    codes: float
    """The RMS of the weight's whole numbers."""
    factors: tuple[int, ...] = (0,)
    """The other operands in each product."""


@dataclass(frozen=True)
class Level(Role):
    """An activation that should have this RMS. The weight that makes it is scaled to suit."""

    rms: float


@dataclass(frozen=True)
class Angles(Role):
    """A rope table: the `function` (cos or sin) of each position's angles."""

    function: str
    style: str


@dataclass(frozen=True)
class Mask(Role):
    """An attention mask, boolean or additive."""


@dataclass(frozen=True)
class Index(Role):
    """Positions along an axis of this size."""

    size: Size


@dataclass(frozen=True)
class Choices(Role):
    """Numbers from 0 up to, but without, this count. The samples in one row differ, as a token's experts do."""

    count: Size


@dataclass(frozen=True)
class Lengths(Role):
    """Sequence lengths with this sum."""

    total: Size


@dataclass(frozen=True)
class Slots(Role):
    """Rows of a paged cache."""

    blocks: Size
    block_size: Size
    apart: bool = field(default=False, compare=False)
    """The sequences that the node's `Lengths` give must not share a block."""


@dataclass(frozen=True)
class BlockTable(Role):
    """Blocks of a paged cache. The node's operand with the role `ContextLengths` says how many of them are read."""

    blocks: Size
    block_size: Size


@dataclass(frozen=True)
class ContextLengths(Role):
    """Lengths from 1 to this limit. If the node also has `Lengths`, they count those new tokens too."""

    limit: Size


GAIN = Around(1.0, 0.25)
BIAS = Around(0.0, 0.25)
POSITIVE = Between(0.5, 2.0)
VARIANCE = Variance(0.5, 2.0)
