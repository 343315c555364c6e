"""RmsNorm and LayerNorm, with and without a fused residual sum, and the RmsNorm that gives int8."""

import torch

from ..descriptors import F16, F32, FLOATS, HALVES, I8, Descriptor
from ..errors import NotSimulatedError, require
from .base import Descriptors, Op, Tensors, require_dtype, require_one_dtype
from .params import Params
from .quantized.integers import saturated
from .quantized.quantizers import quantise_rows, row_scales

_BLOCKS = {"NORM": "normParam", "PRENORM": "preNormParam", "POSTNORM": "postNormParam"}
_SMALLEST_EPSILON = 2e-38
_LONGEST_DYNAMIC_ROW = 12288


def _read_form(params: Params, prefix: str) -> tuple[str, Params]:
    """Return NORM, PRENORM or POSTNORM, and the block that holds its keys."""
    form = params.required_choice("layerType", [prefix + name for name in _BLOCKS]).removeprefix(prefix)
    return form, params.block(_BLOCKS[form])


def _read_epsilon(block: Params, name: str, key: str = "epsilon") -> float:
    epsilon = block.number(key, 1e-5)
    require(abs(epsilon) >= _SMALLEST_EPSILON, f"{name}.{key} must be at least 2e-38 in magnitude; got {epsilon}")
    return epsilon


def _read_quantisation(params: Params, block: Params, has_int8: bool = False) -> str:
    """Refuse the quantised forms that are not simulated, and return the dynamicQuantType."""
    quantised = ("QUANT_INT4", "QUANT_INT8", "QUANT_INT16", "QUANT_FLOAT8", "QUANT_FLOAT16")
    if not (has_int8 and block.raw("quantType", None) == "QUANT_INT8"):
        block.expect_off("quantType", ("QUANT_UNDEFINED", "QUANT_UNQUANT"), quantised)
    return params.block("normParam").choice(
        "dynamicQuantType", ("DYNAMIC_QUANT_UNDEFINED", "DYNAMIC_QUANT_SYMMETRIC", "DYNAMIC_QUANT_ASYMMETRIC")
    )


def _require_aligned(x: Descriptor) -> None:
    multiple = 8 if x.dtype == F32 else 16
    require(x.shape[-1] % multiple == 0, f"the last dimension of x must be a multiple of {multiple}; got {x}")


def _require_row(tensor: Descriptor, x: Descriptor, role: str) -> None:
    width = x.shape[-1]
    require(
        tensor.shape[-1] == tensor.count == width, f"{role} must be [{width}] or [1, ..., 1, {width}]; got {tensor}"
    )


def _require_residual(residual: Descriptor, x: Descriptor) -> None:
    require(residual.shape == x.shape, f"the residual must have x's shape; got {residual} and {x}")


class RmsNorm(Op):
    works_in_place = True

    def __init__(self, params: Params) -> None:
        self.form, block = _read_form(params, "RMS_NORM_")
        epsilons = {form: _read_epsilon(params.block(name), name) for form, name in _BLOCKS.items()}
        self.epsilon = epsilons[self.form]
        plain = params.block("normParam")
        _read_epsilon(plain, "normParam", "layerNormEps")
        modes = (
            plain.choice("precisionMode", ("HIGH_PRECISION_MODE", "HIGH_PERFORMANCE_MODE")) == "HIGH_PERFORMANCE_MODE",
            plain.choice("modelType", ("LLAMA_MODEL", "GEMMA_MODEL")) == "GEMMA_MODEL",
            plain.flag("rstd", False),
        )
        require(sum(modes) <= 1, "HIGH_PERFORMANCE_MODE, GEMMA_MODEL and rstd exclude each other")
        self.has_residual = self.form != "NORM"
        self.scales_in_half, self.is_gemma, self.returns_rstd = (mode and not self.has_residual for mode in modes)
        biases = {form: params.block(_BLOCKS[form]).flag("hasBias", False) for form in ("PRENORM", "POSTNORM")}
        self.has_bias = biases.get(self.form, False)
        self.dynamic_type = _read_quantisation(params, block, has_int8=not self.has_residual)
        self.input_count = 2 + self.has_residual + self.has_bias
        self.output_count = 2 if self.form == "PRENORM" or self.returns_rstd else 1

    def infer(self, inputs: Descriptors) -> Descriptors:
        x = inputs[0]
        if self.returns_rstd:
            require_dtype(x, (F32,), "with rstd, x")
        elif self.scales_in_half:
            require_dtype(x, (F16,), "in HIGH_PERFORMANCE_MODE, x")
        else:
            require_dtype(x, HALVES, "without rstd, x")
        require_one_dtype(inputs, "all inputs")
        _require_aligned(x)
        _require_row(inputs[-1], x, "gamma")
        if self.has_bias:
            _require_row(inputs[1], x, "bias")
        if self.has_residual:
            _require_residual(inputs[-2], x)
        if self.returns_rstd:
            return [x, Descriptor((*x.shape[:-1], 1), F32)]
        return [x] * self.output_count

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        total = inputs[0].float()
        if self.has_bias:
            total = total + inputs[1].view(-1)
        if self.has_residual:
            total = total + inputs[-2]
        rstd = (total.square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
        gamma = inputs[-1].view(-1).float()
        normalised = total * rstd
        if self.scales_in_half:
            normalised = normalised.half().float()
        outputs[0].copy_(normalised.mul_(1 + gamma if self.is_gemma else gamma))
        if self.output_count == 2:
            outputs[1].copy_(rstd if self.returns_rstd else total)


def make_rms_norm(params: Params) -> Op:
    norm = RmsNorm(params)
    if norm.has_residual or params.block("normParam").raw("quantType", None) != "QUANT_INT8":
        return norm
    require(
        not (norm.is_gemma or norm.scales_in_half), "QUANT_INT8 takes neither GEMMA_MODEL nor HIGH_PERFORMANCE_MODE"
    )
    if norm.returns_rstd or norm.dynamic_type == "DYNAMIC_QUANT_ASYMMETRIC":
        raise NotSimulatedError("QUANT_INT8 with rstd or with DYNAMIC_QUANT_ASYMMETRIC")
    return QuantisingRmsNorm(norm.epsilon, is_dynamic=norm.dynamic_type == "DYNAMIC_QUANT_SYMMETRIC")


class QuantisingRmsNorm(Op):
    """x, gamma and beta, and then a scale and an offset, unless it finds a scale for each row itself."""

    def __init__(self, epsilon: float, is_dynamic: bool) -> None:
        self.epsilon, self.is_dynamic = epsilon, is_dynamic
        self.input_count, self.output_count = (3, 2) if is_dynamic else (5, 1)

    def infer(self, inputs: Descriptors) -> Descriptors:
        x, gamma, beta = inputs[:3]
        require_dtype(x, (F16,) if self.is_dynamic else HALVES, "with dynamicQuantType, x" if self.is_dynamic else "x")
        require_one_dtype(inputs[:4], "x, gamma, beta and any scale")
        _require_aligned(x)
        _require_row(gamma, x, "gamma")
        _require_row(beta, x, "beta")
        if self.is_dynamic:
            require(
                x.shape[-1] <= _LONGEST_DYNAMIC_ROW,
                f"with dynamicQuantType, the last axis is at most {_LONGEST_DYNAMIC_ROW}; got {x}",
            )
            return [Descriptor(x.shape, I8), row_scales(x)]
        scale, offset = inputs[3:]
        require_dtype(offset, (I8,), "the offset")
        require(scale.shape == offset.shape == (1,), f"the scale and the offset must be [1]; got {scale} and {offset}")
        return [Descriptor(x.shape, I8)]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        x, (gamma, beta, *static) = inputs[0].float(), (each.view(-1).float() for each in inputs[1:])
        normalised = x * (x.square().mean(-1, keepdim=True) + self.epsilon).rsqrt() * gamma + beta
        if self.is_dynamic:
            quantise_rows(normalised, outputs)
        else:
            scale, offset = static
            outputs[0].copy_(saturated((normalised * (1 / scale) + offset).half()))


def make_layer_norm(params: Params) -> Op:
    form, block = _read_form(params, "LAYER_NORM_")
    _read_epsilon(params.block("normParam"), "normParam")
    epsilon = _read_epsilon(block, _BLOCKS[form])
    _read_quantisation(params, block)
    if form == "NORM":
        block.integer("beginParamsAxis", 0)
        return LayerNorm(epsilon, block.integer("beginNormAxis", 0))
    return ResidualLayerNorm(epsilon, block.number("zoomScaleValue", 1.0), returns_sum=form == "PRENORM")


def _standardise(x: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Normalise each run of `gamma.numel()` elements, in float32."""
    rows = x.float().view(-1, gamma.numel())
    centred = rows - rows.mean(1, keepdim=True)
    centred *= (centred.square().mean(1, keepdim=True) + epsilon).rsqrt()
    return centred.mul_(gamma.view(-1).float()).add_(beta.view(-1).float()).view(x.shape)


class LayerNorm(Op):
    input_count = 3

    def __init__(self, epsilon: float, first_axis: int) -> None:
        self.epsilon = epsilon
        self.first_axis = first_axis

    def infer(self, inputs: Descriptors) -> Descriptors:
        x, gamma, beta = inputs
        require_dtype(x, FLOATS, "x")
        require_one_dtype(inputs, "x, gamma and beta")
        require(
            gamma.rank <= x.rank and self.first_axis in (x.rank - gamma.rank, -gamma.rank),
            "normParam.beginNormAxis (0 by default) must leave as many axes as gamma has; "
            f"it is {self.first_axis}, x is {x} and gamma is {gamma}",
        )
        require(
            x.shape[self.first_axis :] == gamma.shape == beta.shape,
            f"gamma and beta must match the last dimensions of x; got {gamma} and {beta} for {x}",
        )
        return [x]

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        x, gamma, beta = inputs
        outputs[0].copy_(_standardise(x, gamma, beta, self.epsilon))


class ResidualLayerNorm(Op):
    input_count = 4

    def __init__(self, epsilon: float, zoom: float, returns_sum: bool) -> None:
        self.epsilon = epsilon
        self.zoom = zoom
        self.returns_sum = returns_sum
        self.output_count = 2 if returns_sum else 1

    def infer(self, inputs: Descriptors) -> Descriptors:
        x, residual, gamma, beta = inputs
        if self.returns_sum:
            require_dtype(x, HALVES, "for PRENORM, x")
        else:
            require_dtype(x, (F16,), "for POSTNORM, x")
        require_one_dtype(inputs, "all inputs")
        _require_aligned(x)
        _require_residual(residual, x)
        _require_row(gamma, x, "gamma")
        _require_row(beta, x, "beta")
        return [x] * self.output_count

    def launch(self, inputs: Tensors, outputs: Tensors) -> None:
        x, residual, gamma, beta = inputs
        total = x.float() + self.zoom * residual.float()
        outputs[0].copy_(_standardise(total, gamma, beta, self.epsilon))
        if self.returns_sum:
            outputs[1].copy_(total)
