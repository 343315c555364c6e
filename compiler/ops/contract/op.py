"""What every op defines. Nothing outside an op knows more of it than this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict

from ... import dims
from ...dims import Dim, Size
from ...dtypes import DType, Scalar
from ...values import Guard, TensorType, Value, literal
from .attributes import map_nested
from .cases import Case
from .division import Division
from .mistakes import Mistake
from .roles import BIAS, Factor, Role
from .tensors import Accepted, Array, Candidate, Leeway, Noise, Numpy, Outputs, PerOutput, Tensor, Torch


class Product(NamedTuple):
    """Each element of the result is a sum of products of the first operand and a second factor, and perhaps a bias."""

    terms: Size
    summed_axes: tuple[int, int] | None = None
    """The axis of each factor that is summed over, if it is one axis."""
    column_axis: int | None = None
    """If the second factor is a matrix: its axis that becomes the last axis of the result."""
    bias_axis: int = -1
    """The axis of the result that the bias runs along."""
    bias_operand: int = 2
    """The position of the bias, which is last."""
    bias_by_row: bool = False
    """Each row of the result takes its own bias, so the bias cannot be added afterwards."""
    bias_scale: int | None = None
    """The position of the operand that the bias is multiplied by, if the bias holds whole numbers."""
    second_operand: int = 1
    """The position of the second factor. With `column_axis`, the operands after it have a row for each column."""


class Builder(Protocol):
    """What a decomposition writes its nodes with."""

    def __call__(self, op: Op, /, *operands: Value | Scalar) -> Value: ...
    def apply(self, op: Op, /, *operands: Value | Scalar) -> tuple[Value, ...]: ...
    def cast(self, x: Value, dtype: DType, /) -> Value: ...
    def widen(self, x: Value, /) -> Value: ...
    def reshape(self, x: Value, /, *shape: Size) -> Value: ...
    def transpose(self, x: Value, /, *perm: int) -> Value: ...
    def narrow(self, x: Value, axis: int, start: Size, length: Size, /) -> Value: ...


if TYPE_CHECKING:
    from typing_extensions import Self, TypeVarTuple, Unpack

    First = TypeVarTuple("First")
    X = TypeVar("X")
    R = TypeVar("R")
    Method: TypeAlias = (
        Callable[[Any, Unpack[First], X], R]
        | Callable[[Any, Unpack[First]], R]
        | Callable[[Any, Unpack[First], X, X], R]
        | Callable[[Any, Unpack[First], X, X, X], R]
        | Callable[[Any, Unpack[First], X, X, X, X], R]
        | Callable[[Any, Unpack[First], X, X, X, X, X], R]
    )
    """A method that takes the `First` arguments and then an `X` for each operand, and returns `R`."""

    class _Noises(Noise, tuple[Noise, ...]):
        """An override may take it as one Noise, or as one for each output."""

    class _Results(Tensor, Outputs):  # type: ignore[misc]
        """An override may take it as one tensor, or as one for each output."""

    class _Signatures(BaseModel):
        """mypy checks each override against these. A method of `Op` cannot say "an X for each of my operands"."""

        resolve: ClassVar[Method[TensorType, Op]]
        infer: ClassVar[Method[TensorType, PerOutput[TensorType]]]
        guards: ClassVar[Method[TensorType, Iterable[Guard]]]
        compute: ClassVar[Method[Torch, Tensor, PerOutput[Tensor]]]
        fold: ClassVar[Method[Numpy, Array, PerOutput[Array] | None]]
        decompose: ClassVar[Method[Builder, Value, Value | Sequence[Value] | None]]
        as_product: ClassVar[Method[TensorType, Product | None]]
        kernel_error: ClassVar[Method[Torch, _Noises, _Results, Tensor, PerOutput[Tensor | None]]]
        leaking: ClassVar[Method[Torch, Tensor, PerOutput[Tensor] | None]]
        close_call: ClassVar[Method[Torch, _Results, Sequence[Tensor], Tensor, PerOutput[Tensor]]]
        breaking_ties: ClassVar[Method[Torch, Tensor, Tensor, PerOutput[Tensor]]]
        accepts: ClassVar[Method[Torch, Candidate, Tensor, Accepted | None]]
        unclipped: ClassVar[Method[Torch, Tensor, Tensor | None]]
        drift: ClassVar[Method[Torch, DType, Tensor, Tensor]]
        extremes: ClassVar[Method[Torch, Sequence[Tensor], Tensor, tuple[Tensor, Tensor]]]
        leeway: ClassVar[Method[Torch, Noise, Sequence[Tensor], Tensor, Leeway]]
        following: ClassVar[Method[Torch, _Results, Tensor, PerOutput[Tensor]]]
        mistakes: ClassVar[Method[TensorType, Iterable[Mistake]]]
        cancelling_terms: ClassVar[Method[Torch, Tensor, Tensor, Outputs]]
        recomputing_error: ClassVar[Method[Torch, Noise, Tensor, Tensor | None]]
        roles: ClassVar[Method[TensorType, Mapping[int, Role]]]
        magnitude: ClassVar[Method[float, PerOutput[float]]]
        divisions: ClassVar[Method[TensorType, Iterable[Division]]]
        division: ClassVar[Method[int, int, Callable[[int], bool], TensorType, Division | None]]

else:
    _Signatures = BaseModel


class Op(_Signatures):
    """One op, whole: its fields are its attributes, and most of its methods take one argument for each operand.

    An op with several outputs takes and gives a tuple wherever an op with one output has a single item.
    `infer`, `compute` and `cases` are required. The rest have defaults.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    # Its form in a spec

    name: ClassVar[str]
    operands: ClassVar[tuple[str, ...]]
    """Their names. `bias?` is optional, and `x...` is any number."""
    cases: ClassVar[tuple[Case, ...]] = ()
    takes_numbers: ClassVar[bool] = False
    """A number may stand for an operand."""
    internal: ClassVar[tuple[str, ...]] = ()
    """The fields that a spec may not set."""
    wide_operands: ClassVar[tuple[int, ...]] = ()
    wide_outputs: ClassVar[tuple[int, ...]] = ()
    """Scales, which `--precision` keeps in float32 whatever dtype it gives the node."""

    @property
    def hint(self) -> str:
        """A word for the name of an unnamed result."""
        return self.name

    def number(self, number: Scalar, dtype: DType) -> Value:
        """The operand that a number stands for, beside tensors of that dtype."""
        return literal(number, dtype)

    def resolve(self, *types: Any, **_: Any) -> Op:
        """The same op with explicit attributes: no negative axis, no -1 and no default that depends on a shape."""
        return self

    def as_written(self) -> Op:
        """The resolved op, with attributes that a spec reads back with the same meaning."""
        return self

    def infer(self, *types: Any, **_: Any) -> PerOutput[TensorType]:
        """The types of the outputs. Raises GraphcError with the cause; the caller adds the place."""
        raise NotImplementedError

    def guards(self, *types: Any, **_: Any) -> Iterable[Guard]:
        """What `infer` took on trust about the free dims."""
        return ()

    # Its meaning

    exact: ClassVar[bool] = False
    """It moves or selects elements, so no rounding is allowed."""
    view: ClassVar[bool] = False
    """A backend may give a result that shares the storage of the first operand."""
    caches: ClassVar[tuple[int, ...]] = ()
    """The operands that are paged caches. `compute` gets them as `golden.cache.Cache`."""
    read_in_part: ClassVar[tuple[int, ...]] = ()
    """The operands that `compute` gets as they are stored. It widens only the parts that it reads."""
    overwritten: ClassVar[tuple[int, ...]] = ()
    """For each of the last outputs, the operand whose storage it takes over."""
    way_out: ClassVar[str] = ""
    """For an op that does not decompose: what to do on a target that has no rule for it."""

    @property
    def moves_rows(self) -> bool:
        """It only copies a row for each token into its caches. Its slots are the last operand."""
        return self.exact and bool(self.overwritten)

    def compute(self, torch: Torch, /, *tensors: Any, **_: Any) -> PerOutput[Tensor]:
        """The meaning, in torch, for the golden alone. Floats come in float64 or float32."""
        raise NotImplementedError

    def fold(self, np: Numpy, /, *arrays: Any, **_: Any) -> PerOutput[Array] | None:
        """The meaning, in numpy, for operands that are constants. Without it the decomposition is folded."""
        return None

    def decompose(self, b: Builder, /, *values: Any, **_: Any) -> Value | Sequence[Value] | None:
        """The op in simpler ones, for a target that has no rule for it. None if these attributes have no such form."""
        return None

    def as_product(self, *types: Any, **_: Any) -> Product | None:
        """A product gets scaled sample data, bounded memory in the golden, and a yardstick for partial sums."""
        return None

    @property
    def picks_along(self) -> int | None:
        """The axis along which it takes whole entries of its first operand, if that is all it does."""
        return None

    def moves_axis(self, axis: int) -> int | None:
        """Where that axis is in the result, if the op does no more than order the axes or change the dtype."""
        return None

    # What the verifier allows, and the faults that it knows

    fittable_attribute: ClassVar[str | None] = None
    """A positive attribute that a port may have set to any value. A failure's cause is sought over its range."""
    cost: ClassVar[int] = 1
    """The work for one element of the result, where an elementwise op has 1. A product's follows from its terms."""
    open_ties: ClassVar[bool] = False
    """Kernels break ties in different ways, so even integer operands can be a close call."""
    rounds: ClassVar[bool] = False
    """For an op that `decides`: its first output is many floats, rounded. It defines `drift` and `extremes`."""
    added_weight: ClassVar[str] = ""
    """What a weight is called that a later node adds to the result. A cause says so if a port drops that weight."""
    choices: ClassVar[int | None] = None
    """For an op that `decides`: the output whose rows are sets of choices, each in any order.

    The other outputs have an entry for each choice, in the same order. Such an op defines `leeway` and `following`, and
    not `close_call` or `accepts`. The verifier follows a candidate's choices through the later nodes.
    """
    mixes: ClassVar[bool] = False
    """Each element of the result adds up the errors of several elements of an operand.

    With only `noise.operand`, its `kernel_error` must then say how much of those errors reaches each element.
    """
    linear_in: ClassVar[tuple[int, ...]] = ()
    """For an op that `mixes`: the operands of which the result is a weighted sum."""

    @property
    def decides(self) -> bool:
        """The result jumps where a float operand crosses a boundary, as a comparison's does."""
        return False

    def kernel_error(self, torch: Torch, noise: Any, y: Any, /, *tensors: Any, **_: Any) -> Any:
        """The RMS error of each element in the least exact of honest kernels, apart from the final rounding.

        `noise` is a Noise and `y` the true result, for each output.
        """
        return None

    def leaking(self, torch: Torch, /, *tensors: Any, **_: Any) -> Any:
        """The result of an honest kernel that lets a masked NaN or infinity through. None if there is none to leak."""
        return None

    def close_call(self, torch: Torch, y: Any, margins: Sequence[Tensor], /, *tensors: Any, **_: Any) -> Any:
        """For an op that `decides`: another result, wherever operands that are off by their margins could give one."""
        raise NotImplementedError

    def drift(self, torch: Torch, dtype: DType, /, *tensors: Any, **_: Any) -> Tensor:
        """For an op that `rounds`: how far an honest kernel's own arithmetic may move operand 0, of that dtype."""
        raise NotImplementedError

    def extremes(self, torch: Torch, margins: Sequence[Tensor], /, *tensors: Any, **_: Any) -> tuple[Tensor, Tensor]:
        """For an op that `rounds`: the least and the most of each number, if the operands are off by their margins."""
        raise NotImplementedError

    def unclipped(self, torch: Torch, /, *tensors: Any, **_: Any) -> Tensor | None:
        """For an op that `rounds`: its first output before rounding and clipping. None if no value is out of range."""
        return None

    def breaking_ties(self, torch: Torch, chance: Tensor, /, *tensors: Any, **_: Any) -> PerOutput[Tensor]:
        """For an op with `open_ties`: `compute`, with ties broken by a random number for each element of operand 0."""
        return self.compute(torch, *tensors)

    def accepts(self, torch: Torch, candidate: Candidate, /, *tensors: Any, **_: Any) -> Accepted | None:
        """For an op that `decides`: which elements of an integer output are right, though not the golden's.

        By default, any value is accepted where an honest run differs from the golden.
        """
        return None

    def leeway(self, torch: Torch, noise: Noise, margins: Sequence[Tensor], /, *tensors: Any, **_: Any) -> Leeway:
        """For an op with `choices`: those that a kernel with this noise could make, if its operands are off so far."""
        raise NotImplementedError

    def following(self, torch: Torch, y: Any, /, *tensors: Any, **_: Any) -> Any:
        """For an op that `decides`: `compute`, with the choices that gave the results `y`. Gradients follow them."""
        return self.compute(torch, *tensors)

    def mistakes(self, *types: Any, **_: Any) -> Iterable[Mistake]:
        """The wrong conventions that ports follow. Each keeps the shape of the result."""
        return ()

    def with_attributes(self, kind: str, says: str, **attributes: object) -> Mistake:
        """The mistake of computing this op with other attributes."""
        return Mistake(kind, says, self.replace(**attributes).compute)

    def with_operands(self, kind: str, says: str, change: Callable[..., Sequence[Tensor]]) -> Mistake:
        """The mistake of computing this op on what `change` makes of its operands."""
        return Mistake(kind, says, lambda torch, *operands: self.compute(torch, *change(*operands)))

    # Its gradient

    has_gradient: ClassVar[bool] = True
    """If not, a graph with this op is refused wherever gradients are asked for."""
    piecewise_gradient: ClassVar[bool] = False
    """The gradient jumps where an operand crosses a boundary, as a ReLU's does."""
    repeats_elements: ClassVar[bool] = False
    """It is `exact`, but may read an element many times, so its gradient is a sum."""
    not_learnt: ClassVar[tuple[int, ...]] = ()
    """The operands that training leaves as they are."""
    gradient_cancels: ClassVar[bool] = False
    """The gradient of the first operands is a difference of larger terms, as a softmax's is."""

    def cancelling_terms(self, torch: Torch, weighted: Tensor, /, *tensors: Any, **_: Any) -> Outputs:
        """For each of those operands, the size of the terms. `weighted` is the result times the result's gradient."""
        return (weighted,)

    def recomputing_error(self, torch: Torch, noise: Noise, /, *tensors: Any, **_: Any) -> Tensor | None:
        """If `gradient_cancels`: for each row, the relative error of a backward kernel that computes it again."""
        return None

    def first_wins_ties(self) -> Callable[..., Tensor] | None:
        """`compute`, but at a tie the first operand gets the whole gradient. torch splits it; TensorFlow does this."""
        return None

    # Its sample data

    def roles(self, *types: Any, **_: Any) -> Mapping[int, Role]:
        """What the op expects of its operands, by position."""
        product = self.as_product(*types)
        return {0: Factor(product.terms), 1: Factor(product.terms), product.bias_operand: BIAS} if product else {}

    def carried(self, output: int, count: int) -> Iterable[int]:
        """Which of `count` operands must meet a role that is asked of that output."""
        return ()

    def magnitude(self, *rms: Any, **_: Any) -> PerOutput[float]:
        """The RMS of the result, roughly, from those of the operands."""
        return float(rms[0]) if rms else 1.0

    # Tensor parallelism

    never_gathers: ClassVar[bool] = False
    """A sharding that it cannot carry is an error. Gathering would repeat a layer's attention on every rank."""

    takes_partial_sums: ClassVar[bool] = False
    """It is linear in its first operand and makes it smaller, so ranks add up its results and not that operand."""

    def divisions(self, *types: Any, **_: Any) -> Iterable[Division]:
        """The ways in which each rank can run it on its own slices, the best first. With none, it runs whole."""
        return ()

    def division(
        self, position: int, axis: int, taken_apart: Callable[[int], bool], /, *types: Any, **_: Any
    ) -> Division | None:
        """The way that has that axis of that operand sharded.

        `taken_apart` says whether an axis of the result only tells fused tensors apart, as in `[T, 3, H, D]`.
        """
        return next((division for division in self.divisions(*types) if division.inputs[position] == axis), None)

    def on_one_rank(self, own: Division, outputs: Sequence[TensorType]) -> Op:
        """The op with one rank's sizes in its attributes. `own` has that rank's `units` and `edges`."""
        return self

    # Not to be overridden

    def typed(self, types: Sequence[TensorType]) -> tuple[Op, tuple[TensorType, ...]]:
        """The resolved op and the types of its outputs."""
        op = self.resolve(*types)
        result = op.infer(*types)
        return op, (result,) if isinstance(result, TensorType) else result

    def replace(self, **attributes: object) -> Self:
        return self.model_copy(update=attributes)

    def in_dtype(self, dtype: DType) -> Self:
        """The op with this dtype wherever an attribute names a float dtype."""
        return self.replace(**{key: dtype for key, value in self if isinstance(value, DType) and value.is_float})

    def free_dims(self) -> tuple[str, ...]:
        """The dims that its attributes mention."""
        flat = (item for value in self.__dict__.values() for item in (value if isinstance(value, tuple) else (value,)))
        return dims.symbols(*(item for item in flat if isinstance(item, Dim)))

    def at(self, sizes: Mapping[str, int]) -> Self:
        """The op with numbers for the dims in its attributes."""

        def fix(item: object) -> object:
            return dims.substitute(item, sizes) if isinstance(item, Dim) else item

        return self.replace(**{key: map_nested(fix, value) for key, value in self}) if self.free_dims() else self
