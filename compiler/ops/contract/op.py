"""What every op defines, and the checks that their shape rules share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

from pydantic import BaseModel, ConfigDict

from ... import dims
from ...dims import Dim, Shape, Size
from ...errors import GraphcError
from ...ir import Guard, TensorType
from .attributes import map_nested
from .cases import Case
from .mistakes import Mistake
from .roles import Role

if TYPE_CHECKING:
    from typing_extensions import Self

# The compiler imports no framework. The golden and the constant folder hand theirs in.
Torch: TypeAlias = Any
Tensor: TypeAlias = Any
Numpy: TypeAlias = Any
Array: TypeAlias = Any

ROUNDING = 0.43
"""The RMS relative error of one rounding, in units of the largest."""


class Noise(NamedTuple):
    """The RMS relative error of one rounding to the stored dtype, and of one step of a kernel's arithmetic."""

    store: float
    step: float

    def of_sum(self, terms: int) -> float:
        """The relative error of adding that many terms one after another."""
        return float(self.step * (1 + terms / 2) ** 0.5)


class OperandError(GraphcError):
    """A shape rule's complaint about one operand or attribute, so that the loader can point at it."""

    def __init__(self, message: str, about: str) -> None:
        super().__init__(message)
        self.about = about


class Op(BaseModel):
    """One op, whole: its fields are its attributes, and its methods take one argument for each operand.

    `infer`, `compute` and `cases` are required. The rest have defaults.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    name: ClassVar[str]
    operands: ClassVar[tuple[str, ...]]
    """Their names. `bias?` is optional, and `x...` is any number."""
    cases: ClassVar[tuple[Case, ...]] = ()
    exact: ClassVar[bool] = False
    """It moves or selects elements, so no rounding is allowed."""
    kinked: ClassVar[bool] = False
    """It is not `exact`, and yet its gradient jumps where an operand crosses a boundary."""
    view: ClassVar[bool] = False
    """A backend may give a result that shares the storage of the first operand."""
    takes_numbers: ClassVar[bool] = False
    """A number may stand for an operand."""
    internal: ClassVar[tuple[str, ...]] = ()
    """The fields that a spec may not set."""
    caches: ClassVar[tuple[int, ...]] = ()
    """The operands that are paged caches. `compute` gets them as `golden.cache.Cache`."""
    dial: ClassVar[str | None] = None
    """A positive attribute that a port may have set to any value. A failure's cause is sought over its range."""

    @property
    def hint(self) -> str:
        """A word for the name of an unnamed result."""
        return self.name

    @property
    def decides(self) -> bool:
        """The result jumps where a float operand crosses a boundary, as a comparison's does."""
        return False

    def resolve(self, *types: Any, **_: Any) -> Op:
        """The same op with explicit attributes: no negative axis, no -1 and no default that depends on a shape."""
        return self

    def infer(self, *types: Any, **_: Any) -> TensorType | tuple[TensorType, ...]:
        """The types of the outputs. Raises GraphcError with the cause; the caller adds the place."""
        raise NotImplementedError

    def guards(self, *types: Any, **_: Any) -> Iterable[Guard]:
        """What `infer` took on trust about the free dims."""
        return ()

    def compute(self, *torch_and_tensors: Any, **_: Any) -> Tensor:
        """The meaning, in torch, for the golden alone. Floats come in float64 or float32."""
        raise NotImplementedError

    def spread(self, *torch_noise_result_and_tensors: Any, **_: Any) -> Tensor:
        """The RMS error of each element in the least exact of honest kernels, apart from the final rounding."""
        return None

    def close_call(self, *torch_result_margins_and_tensors: Any, **_: Any) -> Tensor:
        """For an op that `decides`: another result, wherever operands that are off by their margins could give one."""
        raise NotImplementedError

    def mistakes(self, *types: Any, **_: Any) -> Iterable[Mistake]:
        """The wrong conventions that ports follow. Each keeps the shape of the result."""
        return ()

    def with_attributes(self, kind: str, says: str, **attributes: Any) -> Mistake:
        """The mistake of computing this op with other attributes."""
        return Mistake(kind, says, self.replace(**attributes).compute)

    def with_operands(self, kind: str, says: str, change: Callable[..., Sequence[Tensor]]) -> Mistake:
        """The mistake of computing this op on what `change` makes of its operands."""
        return Mistake(kind, says, lambda torch, *operands: self.compute(torch, *change(*operands)))

    def fold(self, *numpy_and_arrays: Any, **_: Any) -> Array:
        """The meaning, in numpy, for operands that are constants. Without it the decomposition is folded."""
        return None

    def decompose(self, *builder_and_values: Any, **_: Any) -> Any:
        """The op in simpler ones, for a target that has no rule for it. None if these attributes have no such form."""
        return None

    def roles(self, *types: Any, **_: Any) -> Mapping[int, Role]:
        """What the op expects of its operands, by position."""
        return {}

    def carried(self, output: int, count: int) -> Iterable[int]:
        """Which of `count` operands must meet a role that is asked of that output."""
        return ()

    def magnitude(self, *rms: Any, **_: Any) -> float:
        """The RMS of the result, roughly, from those of the operands."""
        return float(rms[0]) if rms else 1.0

    def typed(self, types: Sequence[TensorType]) -> tuple[Op, tuple[TensorType, ...]]:
        """The resolved op and the types of its outputs."""
        op = self.resolve(*types)
        result = op.infer(*types)
        return op, (result,) if isinstance(result, TensorType) else result

    def replace(self, **attributes: Any) -> Self:
        return self.model_copy(update=attributes)

    def free_dims(self) -> tuple[str, ...]:
        """The dims that its attributes mention."""
        flat = (item for value in self.__dict__.values() for item in (value if isinstance(value, tuple) else (value,)))
        return dims.symbols(*(item for item in flat if isinstance(item, Dim)))

    def at(self, sizes: Mapping[str, int]) -> Self:
        """The op with numbers for the dims in its attributes."""

        def fix(item: object) -> object:
            return dims.substitute(item, sizes) if isinstance(item, Dim) else item

        return self.replace(**{key: map_nested(fix, value) for key, value in self}) if self.free_dims() else self


def expect(condition: object, about: str, message: str) -> None:
    if not condition:
        raise OperandError(message, about)


def expect_float(**operands: TensorType | None) -> None:
    """The operands have one float dtype."""
    name, first = next(iter(operands.items()))
    assert first is not None
    expect(first.dtype.is_float, name, f"{name} must be a float tensor, and is {first}; add a cast")
    expect_one_dtype(**operands)


def expect_one_dtype(**operands: TensorType | None) -> None:
    (first_name, first), *rest = ((name, type) for name, type in operands.items() if type is not None)
    for name, other in rest:
        if other.dtype is not first.dtype:
            message = f"{name} is {other.dtype}, but {first_name} is {first.dtype}; nothing is promoted, so add a cast"
            raise OperandError(message, name)


def expect_index(**operands: TensorType) -> None:
    for name, type in operands.items():
        expect(type.dtype in ("int32", "int64"), name, f"{name} must be int32 or int64, and is {type.dtype}")


def expect_layout(name: str, type: TensorType, *axes: str) -> Shape:
    """The shape, which must have one size for each named axis."""
    if type.rank != len(axes):
        raise OperandError(f"{name} must be [{', '.join(axes)}], and has shape {list(type.shape)}", name)
    return type.shape


def expect_shape(name: str, type: TensorType | None, shape: Shape, because: str) -> None:
    if type is not None and type.shape != shape:
        raise OperandError(f"{name} has shape {list(type.shape)}, but must be {list(shape)} to match {because}", name)


def fixed(size: Size, about: str, what: str) -> int:
    if isinstance(size, Dim):
        raise OperandError(f"{what} is {size}, which is free at run time; it must be fixed, so use a param", about)
    return size


def normal_axis(axis: int, x: TensorType, about: str = "axis") -> int:
    expect(-x.rank <= axis < x.rank, about, f"axis {axis} is out of range for shape {list(x.shape)}")
    return axis % x.rank


def broadcast(about: str, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = {size for size in sizes if size != 1}
        if len(distinct) > 1:
            raise OperandError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast", about)
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def equal_sizes(a: Size, b: Size, about: str, message: str) -> list[Guard]:
    """No guard if the sizes are always equal, one if a rounded division leaves it open, else an error."""
    expect(a == b or not dims.is_polynomial(a - b), about, message)
    return [] if a == b else [Guard(a - b, True, message)]


def at_least(size: Size, least: Size, about: str, message: str) -> list[Guard]:
    """No guard if the size is always large enough, one if that depends on the dims, else an error."""
    low, high = dims.bounds(size - least)
    expect(high >= 0, about, message)
    return [] if low >= 0 else [Guard(size - least, False, message)]
