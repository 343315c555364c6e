"""Faults, each an edit to one line of the torch target's generated code. They share no code with the ops' mistakes."""

from __future__ import annotations

import re
from typing import NamedTuple


class Fault(NamedTuple):
    name: str
    model: str
    node: str
    old: str
    new: str
    """`old` becomes `new` in the first line that holds it. `$` in `new` stands for `old`."""
    cause: str
    """What the right cause contains."""
    convention: bool = True

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Those in which it is a fault: only float16 is too narrow for the squares."""
        return ("float16",) if self.cause == "overflow" else ("float32", "float16", "bfloat16")


class Twin(NamedTuple):
    """An edit as a Fault's, to another honest kernel. It must pass."""

    name: str
    model: str
    node: str
    old: str
    new: str


def _of(model: str, node: str, old: str, *faults: tuple[str, str, str], convention: bool = True) -> list[Fault]:
    return [Fault(name, model, node, old, new, cause, convention) for name, new, cause in faults]


KERNELS = """
def spoiled(y, index, value=0):
    y = y.clone()
    y[index] = value
    return y

def squares_in_half(x, gain):
    return (x.float() * torch.rsqrt((x * x).float().mean(-1, keepdim=True) + 1e-5) * gain).to(x.dtype)

def summed_in_half(x, w):
    narrow = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float16
    total = 0
    for start in range(0, x.shape[-1], 4):
        total = (F.linear(x[..., start : start + 4].float(), w[:, start : start + 4].float()) + total).to(narrow)
    return total.to(x.dtype)

def one_ahead(q, k, v, lengths):
    sequence = torch.arange(len(lengths)).repeat_interleave(lengths)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return attend(q, k, v, (sequence[:, None] == sequence).tril(1), scale=32**-0.5)[0].transpose(0, 1)

def unbiased_norm(x, gain, shift):
    return (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt() * gain + shift

def spread(codes, steps):
    return steps.repeat_interleave(codes.shape[1] // steps.shape[1], 1)

def nibbles(packed):
    unsigned = packed.view(torch.uint8).int()
    pairs = torch.stack([unsigned % 16, unsigned // 16], 2).flatten(1)
    return torch.where(pairs > 7, pairs - 16, pairs)

def from_codes(x, codes, scale, zero):
    return f32(F.linear, x, (codes - spread(codes, zero)) * spread(codes, scale))

def zeros_last(x, codes, scale, zero):
    sums = x.float().unflatten(1, (scale.shape[1], -1)).sum(2)
    return (F.linear(x.float(), codes * spread(codes, scale)) - F.linear(sums, zero * scale)).to(x.dtype)

def exact_sums(q, w):
    return (q.long() @ w.long().T).float()

def as_int8(steps):
    return steps.clamp(-128, 127).to(torch.int8)

def by_peak(x, peak):
    return as_int8((x.float() * (127 / peak.float())).round()), (peak.float() / 127).expand(len(x), 1)[:, 0].clone()

def f32(function, *tensors, **options):
    return function(*(tensor.float() for tensor in tensors), **options).to(tensors[0].dtype)
"""
_SCALE = f"scale={32**-0.5!r}"
_ATTENTION = f"packed_attention(q_rotated, k_rotated, v, seq_len, {_SCALE}, causal=True)"
_PAGED = "paged_attention(q_rotated, k_cache, v_cache, block_tables, context_lens"
_DOWN = "F.linear(gated, self.down_w)"
_QUANTIZE = "quantize(smoothed, self.in_scale, self.in_offset)"
_STATIC = "static_linear(codes, self.q_w, self.q_scale, self.q_bias,"
_CACHED = "attended_dequantize, attended_dequantize_2"
_BY_TOKEN = "quantize_per_token(merged, levels=127.0)"
_DYNAMIC = "token_codes, token_scale, self.o_w, self.o_scale, self.o_bias"
_INT4 = "weight_only_linear(mlp_in, self.up_w, self.up_scale, self.up_zero, bits=4)"
_STEPS = "smoothed.float() / self.in_scale + self.in_offset"
P, D, M, Q = "llama_prefill", "llama_decode", "mixed", "quantized"

FAULTS = [
    *_of(
        P,
        "layers.2.attended",
        _ATTENTION,
        ("attention: no scale", _ATTENTION.replace(_SCALE, "scale=1"), "scale 1 instead"),
        ("attention: scale of the hidden size", _ATTENTION.replace(_SCALE, "scale=192**-0.5"), "scale 0.0722 instead"),
        ("attention: scale 10% high", _ATTENTION.replace(_SCALE, f"{_SCALE} * 1.1"), "scale 0.19"),
        ("attention: no causal mask", _ATTENTION.replace("True", "False"), "no causal mask"),
        ("attention: mask off by one", "one_ahead(q_rotated, k_rotated, v, seq_len)", "off by one"),
        ("attention: sequences joined", _ATTENTION.replace("seq_len", "seq_len.sum()[None]"), "attend to one another"),
        (
            "attention: kv heads tiled",
            _ATTENTION.replace("k_rotated, v", "k_rotated.repeat(1, 3, 1), v.repeat(1, 3, 1)"),
            "tiled",
        ),
    ),
    *_of(
        P,
        "layers.2.rope",
        "rope(q, cos, sin)",
        ("rope: interleaved", "rope(q, cos, sin, True)", "interleaved rope"),
        ("rope: sign flipped", "rope(q, cos, -sin)", "sign flipped"),
        ("rope: cos and sin swapped", "rope(q, sin, cos)", "cos and sin swapped"),
        ("rope: left out", "q", "not applied"),
    ),
    *_of(
        P,
        "layers.2.mlp_in",
        "rms_norm(residual, self.post_norm, eps=1e-05)",
        ("rms_norm: eps 1e-6", "rms_norm(residual, self.post_norm, eps=1e-6)", "eps 1e-06"),
        ("rms_norm: eps 1e-4", "rms_norm(residual, self.post_norm, eps=1e-4)", "eps 0.0001"),
        ("rms_norm: 1 + weight", "rms_norm(residual, 1 + self.post_norm.float(), eps=1e-5)", "1 + weight"),
        (
            "rms_norm: centred",
            "f32(lambda x, w: F.layer_norm(x, w.shape, w), residual, self.post_norm)",
            "mean subtracted",
        ),
        ("rms_norm: squares in the stored dtype", "squares_in_half(residual, self.post_norm)", "overflow"),
    ),
    *_of(
        P,
        "layers.2.residual",
        "x + attention_out",
        ("add: residual dropped", "attention_out", "first operand left out"),
    ),
    *_of(P, "layers.2.qkv", ", self.qkv_b)", ("linear: bias dropped", ")", "bias left out")),
    *_of(
        P,
        "layers.2.attention_out",
        "merged, self.o_w",
        ("linear: weight transposed", "merged, self.o_w.T.contiguous()", "weight transposed"),
    ),
    *_of(
        P,
        "layers.2.mlp_out",
        _DOWN,
        ("linear: tail of the sum dropped", "f32(F.linear, gated[:, :512], self.down_w[:, :512])", "last whole 16"),
        ("linear: half-precision accumulator", "summed_in_half(gated, self.down_w)", "accumulator"),
    ),
    *_of(
        P,
        "layers.2.mlp_out",
        _DOWN,
        ("linear: one element wrong", "spoiled($, (1, 7), 3)", "one element"),
        ("linear: last row unwritten", "spoiled($, -1)", "last row"),
        ("linear: last 3 columns unwritten", "spoiled($, (..., slice(-3, None)))", "last 3 columns"),
        ("linear: result 3% high", "$ * 1.03", "times 1.03"),
        ("linear: one NaN", "spoiled($, (0, 0), torch.nan)", "one element"),
        convention=False,
    ),
    *_of(
        P,
        "layers.2.gate_up_split",
        "gate_up.split([520, 520], 1)",
        ("split: gate and up swapped", "$[::-1]", "reverse order"),
    ),
    *_of(P, "layers.2.activated", "F.silu(gate)", ("silu: GELU instead", "F.gelu(gate)", "GELU in place")),
    *_of(
        P,
        "embedded",
        "self.embed[input_ids]",
        ("gather: negative index clamped", "self.embed[input_ids.clamp(min=0)]", "negative index"),
    ),
    *_of(
        P,
        "layers.2.cache_write",
        "k_rotated, v, k_cache, v_cache, slots)",
        ("cache_write: slot -1 written", "k_rotated, v, k_cache, v_cache, slots % 768)", "negative slot"),
        ("cache_write: k and v swapped", "v, k_rotated, k_cache, v_cache, slots)", "k and v swapped"),
    ),
    *_of(
        D,
        "layers.2.attended",
        _PAGED,
        ("paged_attention: newest token missed", "$.sub(1).clamp(min=1)", "newest token"),
        ("paged_attention: whole last block", "$.add(15) // 16 * 16", "last block"),
    ),
    *_of(M, "conv", "image, self.conv_w", ("conv2d: kernel flipped", "$.flip(2, 3)", "kernel flipped")),
    *_of(
        M,
        "conv",
        "image, self.conv_w, self.conv_b, padding=1",
        ("conv2d: padding at the end", "F.pad(image, [0, 2, 0, 2]), self.conv_w, self.conv_b", "at the end"),
    ),
    *_of(M, "bn", "self.bn_var, eps=1e-05", ("batch_norm: eps 1e-3", "self.bn_var, eps=1e-3", "eps 0.001")),
    *_of(
        M,
        "pooled",
        "F.max_pool2d(bn, 3, stride=2, padding=1)",
        ("max_pool2d: zero padding", "F.max_pool2d(F.pad(bn, [1] * 4), 3, stride=2)", "padded with zeros"),
    ),
    *_of(
        M,
        "blurred",
        "pooled, 3, stride=1, padding=1",
        ("avg_pool2d: padding not counted", "$, count_include_pad=False", "not counted"),
    ),
    *_of(
        M,
        "patches",
        "pixels.permute([0, 2, 1])",
        ("transpose: a reshape instead", "pixels.reshape(batch, 64, -1)", "reshaped"),
    ),
    *_of(
        M,
        "layers.2.normed",
        "F.layer_norm(x, self.gain.shape, self.gain, self.shift, eps=1e-05)",
        ("layer_norm: eps 1e-12", "F.layer_norm(x, [64], self.gain, self.shift, eps=1e-12)", "eps 0 instead"),
        (
            "layer_norm: variance over n - 1",
            "f32(unbiased_norm, x, self.gain, self.shift)",
            "n - 1",
        ),
    ),
    *_of(
        M,
        "layers.2.attended",
        "attend(q, k, v, mask",
        ("sdpa: padding mask ignored", "attend(q, k, v, None", "mask ignored"),
        ("sdpa: q and k swapped", "attend(k, q, v, mask", "q and k swapped"),
    ),
    *_of(
        M,
        "layers.2.activated",
        "F.gelu(up)",
        ("gelu: tanh approximation", 'F.gelu(up, approximate="tanh")', "tanh GELU"),
        ("gelu: quick approximation", "f32(lambda x: x * torch.sigmoid(1.702 * x), up)", "quick GELU"),
    ),
    *_of(M, "summary", "encoded.mean([1])", ("mean: last token dropped", "encoded[:, :-1].mean([1])", "last element")),
    *_of(M, "probabilities", "logits.softmax(1)", ("softmax: wrong axis", "logits.softmax(0)", "along axis 0")),
    *_of(Q, "layers.2.smoothed", "normed + self.shift", ("add: smoothing bias dropped", "normed", "smoothing bias")),
    *_of(
        Q,
        "layers.2.codes",
        _QUANTIZE,
        ("quantize: offset's sign", _QUANTIZE.replace("self.in_offset", "-self.in_offset.int()"), "wrong sign"),
        ("quantize: truncated", f"as_int8({_STEPS})", "truncation"),
        ("quantize: times the scale", _QUANTIZE.replace("self.in_scale", "1 / self.in_scale"), "reciprocal"),
    ),
    *_of(
        Q,
        "layers.2.projected",
        _STATIC,
        ("static_linear: bias counted twice", _STATIC.replace("self.q_bias", "2 * self.q_bias"), "counted twice"),
        ("static_linear: weight as uint8", _STATIC.replace("self.q_w", "self.q_w.view(torch.uint8)"), "unsigned"),
    ),
    *_of(
        Q,
        "layers.2.attended",
        _CACHED,
        (
            "int8_attention: zero point's sign",
            "*((cache.float() + zero) * scale for cache, zero, scale in "
            "zip((attended_gather, attended_gather_2), self.kv_zeros, self.kv_scales))",
            "wrong sign",
        ),
    ),
    *_of(
        Q,
        "layers.2.attended",
        "self.kv_scales[1:2]",
        ("int8_attention: the keys' scale for the values", "self.kv_scales[:1]", "keys' scale"),
    ),
    *_of(
        Q,
        "layers.2.by_token",
        _BY_TOKEN,
        ("quantize_per_token: one scale for all", "by_peak(merged, merged.abs().max())", "whole tensor"),
        ("quantize_per_token: 127.5 levels", _BY_TOKEN.replace("127.0", "127.5"), "127.5 levels"),
    ),
    *_of(
        Q,
        "layers.2.attention_out",
        f"dynamic_linear({_DYNAMIC},",
        (
            "dynamic_linear: scale on the wrong axis",
            "torch.as_tensor(F.linear(token_codes * token_scale[:, None], self.o_w * self.o_scale) + self.o_bias,",
            "wrong axis",
        ),
        ("dynamic_linear: bias counted twice", "self.o_bias + $", "counted twice"),
    ),
    *_of(
        Q,
        "layers.2.up",
        _INT4,
        (
            "weight_only_linear: nibble order",
            _INT4.replace("self.up_w", "self.up_w << 4 | self.up_w >> 4 & 15"),
            "nibble order",
        ),
        (
            "weight_only_linear: nibbles unsigned",
            "from_codes(mlp_in, nibbles(self.up_w) % 16, self.up_scale, self.up_zero)",
            "unsigned",
        ),
        ("weight_only_linear: zero point's sign", _INT4.replace("self.up_zero", "-self.up_zero"), "wrong sign"),
        ("weight_only_linear: zero point off by one", _INT4.replace("up_zero", "up_zero - 1"), "one too low"),
        (
            "weight_only_linear: scales on the wrong axis",
            re.sub(r"self\.up_(scale|zero)", r"\g<0>.reshape(4, -1).T", _INT4),
            "wrong axis",
        ),
    ),
    *_of(
        Q,
        "layers.2.down",
        "self.down_w, self.down_scale",
        ("expert_weight_only_linear: expert 0's scales", "$[[0] * 4]", "expert 0"),
    ),
]

TWINS = [
    Twin(
        "add: smoothing bias in float32",
        Q,
        "layers.2.smoothed",
        "normed + self.shift",
        "f32(torch.add, normed, self.shift)",
    ),
    Twin(
        "quantize: times the reciprocal, ties away from zero",
        *(Q, "layers.2.codes", _QUANTIZE),
        "as_int8((s := smoothed.float() * (1 / self.in_scale) + self.in_offset).sign() * (s.abs() + 0.5).floor())",
    ),
    Twin(
        "static_linear: bias scaled by itself",
        *(Q, "layers.2.projected", _STATIC),
        "torch.as_tensor(exact_sums(codes, self.q_w) * self.q_scale + self.q_bias * self.q_scale,",
    ),
    Twin(
        "int8_attention: values dequantised to the model's dtype",
        *(Q, "layers.2.attended", _CACHED),
        "$.to(q.dtype).float()",
    ),
    Twin(
        "quantize_per_token: one factor for each row",
        *(Q, "layers.2.by_token", _BY_TOKEN),
        "by_peak(merged, merged.abs().amax(1, keepdim=True))",
    ),
    Twin(
        "dynamic_linear: rounded before the bias",
        *(Q, "layers.2.attention_out", f"dynamic_linear({_DYNAMIC},"),
        "self.o_bias + torch.as_tensor(exact_sums(token_codes, self.o_w) * (token_scale[:, None] * self.o_scale),",
    ),
    Twin(
        "weight_only_linear: weights rounded to the model's dtype",
        *(Q, "layers.2.up", _INT4),
        "f32(F.linear, mlp_in, (((w := nibbles(self.up_w)) - spread(w, self.up_zero)) * spread(w, self.up_scale))"
        ".to(mlp_in.dtype))",
    ),
    Twin(
        "weight_only_linear: zero points subtracted last",
        *(Q, "layers.2.up", _INT4),
        "zeros_last(mlp_in, nibbles(self.up_w), self.up_scale, self.up_zero)",
    ),
    Twin(
        "expert_weight_only_linear: scales in the model's dtype",
        *(Q, "layers.2.down", "self.down_w, self.down_scale"),
        "$.to(activated.dtype)",
    ),
]
