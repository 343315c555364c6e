"""The quantised linear layers. With `ids`, which is `[tokens, k]`, each is the layer of those experts."""

from __future__ import annotations

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.program import Program
from ..formulas.formula import Reduction, Scope
from ..formulas.shapes import Expr, Index, Shape, product, simplify
from ..products.experts import checked_ids, sorted_choices
from .arithmetic import Arithmetic, Integers, WeightOnly
from .parts import weight_traits
from .tiles import Kernel, fits_tiles


def weight_only_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    bits: int,
    ids: Tensor | None = None,
) -> Tensor:
    layer = WeightOnly(
        _matrix(x), _matrix(weight), _matrix(scale), bias and _vector(bias), x.dtype, bits, _matrix(zero)
    )
    return _apply("weight_only_linear", layer, x.shape[:-1], weight.shape[-2], ids)


def static_linear(q: Tensor, weight: Tensor, scale: Tensor, int_bias: Tensor | None = None, *, dtype: str) -> Tensor:
    layer = Integers(_matrix(q), _matrix(weight), _vector(scale), None, dtype, 8, int_bias and _vector(int_bias))
    return _apply("static_linear", layer, q.shape[:-1], weight.shape[-2], None)


def dynamic_linear(
    q: Tensor,
    token_scale: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: str,
    ids: Tensor | None = None,
) -> Tensor:
    operands = _matrix(q), _matrix(weight), _vector(scale), bias and _vector(bias)
    layer = Integers(*operands, dtype, 8, token_scale=_vector(token_scale))
    return _apply("dynamic_linear", layer, q.shape[:-1], weight.shape[-2], ids)


def _matrix(tensor: Tensor) -> Tensor:
    return _viewed(tensor, (product(tensor.shape[:-1]), tensor.shape[-1]))


def _vector(tensor: Tensor) -> Tensor:
    return _viewed(tensor, (product(tensor.shape),))


def _viewed(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor.module.store(tensor) if tensor.rank == len(shape) else tensor.module.view(tensor, shape)


def _apply(op: str, layer: Arithmetic, rows: Shape, columns: Expr, ids: Tensor | None) -> Tensor:
    module, shape = layer.x.module, (*(ids.shape if ids else rows), columns)
    op, results = f"expert_{op}" if ids else op, simplify(product(shape[:-1]))
    fan_out = ids.shape[1] if ids and len(rows) == 1 else 1
    settings = (layer.settings, str(fan_out))
    if not fits_tiles(layer, columns):
        chosen = ids and _vector(checked_ids(op, ids, simplify(layer.weight.shape[0] // columns)))
        reduction = _dot_products(layer, columns, fan_out, chosen)
        operands = [*layer.operands, *filter(None, [chosen])]
        return _viewed(
            module.compute(f"{op}_dot", operands, (results, columns), layer.dtype, reduction, settings), shape
        )
    choices = ids and sorted_choices(op, module.store(ids), layer.weight.shape[0] // columns)
    traits = weight_traits(layer) if isinstance(layer, WeightOnly) else None

    def body(program: Program, out: Array) -> None:
        Kernel(program, layer, columns, results, fan_out, choices, traits).write(out)

    operands = [*layer.operands, *filter(None, [choices, traits])]
    return module.launch(op, operands, module.tensor(shape, layer.dtype), body, settings)


def _dot_products(layer: Arithmetic, columns: Expr, fan_out: Expr, chosen: Tensor | None) -> Reduction:
    """For a GPU, and for sizes that fill no vector. The weights stay packed here too."""

    def place(scope: Scope, index: Index) -> tuple[Expr, Expr]:
        return index[0] // fan_out, scope.read(chosen, index[:1]) * columns + index[1] if chosen else index[1]

    return Reduction(
        "sum",
        layer.sum_type,
        (layer.depth,),
        lambda scope, index, steps: layer.term(scope, *place(scope, index), steps[0]),
        contiguous=True,
        finish=lambda scope, index, total: layer.finish(scope, *place(scope, index), total),
    )
