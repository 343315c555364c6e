"""The types of a model's inputs, and what its nodes turn out to demand of their free dims.

ONNX does not say which dims are equal, nor that a U-Net's height is even. A spec must. So when a node needs two sizes
to agree, one dim is written in terms of the others, and the translation starts again.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from onnx import ValueInfoProto

from ... import dims
from ...dims import Dim, Shape, Size
from ...dtypes import DType
from ...errors import GraphcError, UnsupportedError, listing, suggest
from ...ir import Node, Value
from ..base import Request
from ..translate.builder import GraphBuilder, dtype_named
from .tensors import dtype_of

_UNNAMED = re.compile(r"|\?|None|-1|unk__\d+|.*_dynamic_axes_\d+")
_MULTIPLES = (*range(2, 65), 128, 256)
_SAMPLES = (8, 32, 64, 224, 256, 1024, 16000, 4, 2, 1)


class NarrowedError(Exception):
    """The inputs have new shapes, so the builder is out of date."""


class Inputs:
    def __init__(self, declared: Mapping[str, ValueInfoProto], outputs: list[str], request: Request) -> None:
        self.examples = request.examples_by_name(list(declared))
        for name, example in (self.examples or {}).items():
            if not hasattr(example, "shape"):
                kind = type(example).__name__
                raise GraphcError(f"the example of '{name}' must be a tensor or an array, and is {kind}")
        for name in (*request.input_forms, *(self.examples or ())):
            if name not in declared:
                raise GraphcError(f"the model has no input '{name}'" + suggest(name, declared, list_up_to=8))
        self.dtypes: dict[str, DType] = {}
        self.shapes: dict[str, Shape] = {}
        self._namer, self._tensors = GraphBuilder(""), {*declared, *outputs}
        self._named: dict[str, Size] = {}
        """What has become of each dim that has a name in the model or in --input."""
        self._unnamed: dict[str, Size] = {}
        self._asked: set[str] = set()
        self._samples: dict[str, int] = {}
        for name, info in declared.items():
            self._declare(name, info, request)
        if self.examples is not None:
            self._measure(self.examples)

    def add_to(self, builder: GraphBuilder) -> dict[str, Value]:
        for name in self._symbols():
            builder.dim(name, self._samples.get(name, 2))
        return {name: builder.input(name, self.dtypes[name], shape) for name, shape in self.shapes.items()}

    def notes(self) -> list[str]:
        changed = [f"{name} = {size}" for name, size in self._named.items() if size != dims.symbol(name)]
        changed += [f"{name} = {size}" for name, size in self._unnamed.items() if dims.symbols(size) != (str(size),)]
        return (
            [f"The model's nodes need {', '.join(changed)}, so the spec's inputs have those sizes."] if changed else []
        )

    def sample(self, size: Size) -> int | None:
        """The size in the user's example, if there is one."""
        return dims.substitute(size, self._samples) if set(dims.symbols(size)) <= set(self._samples) else None

    def equate(self, a: Size, b: Size) -> None:
        """Raises NarrowedError if the inputs can be shaped so that the sizes are always equal."""
        gap = a - b
        if isinstance(gap, int) or self.sample(gap) or _vanishes(gap):
            return
        order = [name for name in reversed(self._symbols()) if name in dims.symbols(gap)]
        for name, size in self._solutions(gap, sorted(order, key=lambda name: name in self._named)):
            values = {each: dims.symbol(each) for each in self._symbols()} | {name: size}
            if dims.substitute(gap, values) != 0 or (name in self._asked and isinstance(size, int)):
                continue
            if isinstance(size, Dim) and (fresh := dims.symbols(size)[0]) not in values:
                if name in self._samples:
                    self._samples[fresh] = max(self._samples[name] // dims.substitute(size, {fresh: 1}), 1)
                if name in self._samples and self.sample(size) != self._samples[name]:
                    continue
            self.shapes = {key: tuple(dims.substitute(s, values) for s in shape) for key, shape in self.shapes.items()}
            self._named = {key: dims.substitute(old, values) for key, old in self._named.items()}
            self._unnamed = {key: dims.substitute(old, values) for key, old in self._unnamed.items()}
            raise NarrowedError

    def steady(self, size: Size) -> None:
        """Narrows the inputs, if a size such as a padding is fixed wherever the dims are round numbers."""
        if not dims.is_polynomial(size):
            self.equate(size, dims.substitute(size, dict.fromkeys(dims.symbols(size), math.lcm(*_MULTIPLES))))

    def choose_samples(self, builder: GraphBuilder) -> None:
        """Give each dim that the user gave no size the first of some usual ones at which every node works."""
        inner = set(dims.symbols(*(size for shape in self.shapes.values() for size in shape[1:])))
        pixels = set(dims.symbols(*(size for shape in self.shapes.values() if len(shape) > 3 for size in shape[2:])))
        open_dims = [name for name in builder.dims if name not in self._samples]
        limits = {limit for node in builder.nodes for limit in _limits(node)} if open_dims else set()
        for grown, usual in itertools.product((inner, set(open_dims)), _SAMPLES):  # a leading dim is mostly a batch
            for name in open_dims:
                size = max(usual, 32) if name in pixels and usual == _SAMPLES[0] else usual
                builder.dims[name] = max(size // _divided(name)[1], min(usual, 2)) if name in grown else min(usual, 2)
            values = ((dims.substitute(size, builder.dims), exact) for size, exact in limits)
            if all(value == 0 if exact else value >= 0 for value, exact in values):
                return
        raise GraphcError(
            f"none of the default sample sizes for {listing(open_dims)} fit {builder.name}; "
            "give sizes with --input or --inputs"
        )

    def _symbols(self) -> tuple[str, ...]:
        return dims.symbols(*(size for shape in self.shapes.values() for size in shape))

    def _solutions(self, gap: Dim, names: list[str]) -> Iterator[tuple[str, Size]]:
        same = {name: dims.symbol(name) for name in names}
        if dims.is_polynomial(gap):
            for name in names:
                offset, at_one = (dims.substitute(gap, {**same, name: number}) for number in (0, 1))
                size = None if at_one == offset else dims.exact_quotient(-offset, at_one - offset)
                if size is not None and dims.bounds(size)[0] >= 1:
                    yield name, size
            return
        yield from ((name, same[other]) for name in names for other in names if other != name)
        for name in names:
            whole, by = _divided(name)
            yield from ((name, count * dims.symbol(f"{whole}_over_{by * count}")) for count in _MULTIPLES)

    def _declare(self, name: str, info: ValueInfoProto, request: Request) -> None:
        form, example = request.input_forms.get(name), (self.examples or {}).get(name)
        kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
        if kind not in (None, "tensor_type"):
            raise UnsupportedError(f"the input '{name}' is of {kind.replace('_', ' ')}, and a spec has only tensors")
        try:
            dtype = dtype_of(tensor.elem_type) if tensor.elem_type else form and form.dtype
        except GraphcError as error:
            raise UnsupportedError(
                f"the input '{name}': {error.message}; use --from-tensors to start the import after this input"
            ) from None
        if form and form.dtype and form.dtype is not dtype:
            raise GraphcError(f"the input '{name}' is {dtype} in the model, and --input says {form.dtype}")
        dtype = dtype or (None if example is None else dtype_named(example.dtype))
        stated = [
            each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else each.dim_param
            for each in tensor.shape.dim
        ]
        if form and tensor.HasField("shape") and len(form.shape) != len(stated):
            raise GraphcError(f"the input '{name}' has {len(stated)} axes, and --input gives {len(form.shape)}")
        shape = form.shape if form else stated if tensor.HasField("shape") else getattr(example, "shape", None)
        if dtype is None or shape is None:
            raise GraphcError(f"the model does not give the type of '{name}'; add --input {name}=SHAPE:DTYPE")
        self.dtypes[name] = dtype
        self.shapes[name] = tuple(self._size(size, name, axis) for axis, size in enumerate(shape))
        for word, size in zip(form.shape, self.shapes[name], strict=True) if form else ():
            if isinstance(word, str):
                self._asked.add(str(size))
                if word in request.sample_sizes:
                    self._samples[str(size)] = request.sample_sizes[word]

    def _size(self, stated: int | str, tensor: str, axis: int) -> Size:
        """Only a product is taken at its word. Exporters write `past + 1` where the nodes need `past + tokens`."""
        if not isinstance(stated, str):
            return int(stated)
        if _UNNAMED.fullmatch(stated):
            first = not axis and "batch" not in self._namer.dims
            dim = self._namer.dim("batch" if first else f"{tensor}_{axis}", 1)
            self._unnamed[str(dim)] = dim
            return dim
        if product := re.fullmatch(r"([1-9]\d*) ?\* ?([A-Za-z_]\w*)", stated):
            return int(product[1]) * self._size(product[2], tensor, axis)
        dim = self._namer.dim(f"{stated}_size" if stated in self._tensors else stated, 1)
        if not re.search(r"[-+*/]", stated):
            self._named[str(dim)] = dim
        return dim

    def _measure(self, examples: Mapping[str, Any]) -> None:
        pairs: list[tuple[Size, int]] = []
        for name, shape in self.shapes.items():
            if name not in examples:
                raise GraphcError(f"the example inputs lack '{name}'")
            if len(examples[name].shape) == len(shape):
                pairs += zip(shape, examples[name].shape, strict=True)
        for index, name, slope, _ in dims.solving_order([size for size, _ in pairs]):
            self._samples[name] = max(int(pairs[index][1]) // dims.substitute(slope, {}), 1)
        for name, shape in self.shapes.items():
            if [self.sample(size) for size in shape] != list(examples[name].shape):
                raise GraphcError(f"the example of '{name}' is {list(examples[name].shape)}, and must be {list(shape)}")


def _vanishes(gap: Dim) -> bool:
    """It is 0 at all but tiny sizes, though it does not look so. A check on each call then serves."""
    names = dims.symbols(gap)
    points = ({name: size * 3**index + index for index, name in enumerate(names)} for size in range(1000, 1256))
    return not dims.is_polynomial(gap) and not any(dims.substitute(gap, point) for point in points)


def _divided(name: str) -> tuple[str, int]:
    found = re.fullmatch(r"(.+)_over_([1-9]\d*)", name)
    return (found[1], int(found[2])) if found else (name, 1)


def _limits(node: Node) -> Iterator[tuple[Size, bool]]:
    """Sizes that must not be negative, and whether they must be 0."""
    yield from ((size - 1, False) for value in node.outputs for size in value.shape if isinstance(size, Dim))
    yield from ((guard.size, guard.zero) for guard in node.op.guards(*node.input_types))
