"""The rules that turn what an exporter wrote into what a person would."""

from __future__ import annotations

from . import attention, exported, formulas, indices, products, tidying

RULES = (
    tidying.without_no_ops,
    tidying.merged,
    tidying.roots,
    indices.uniform_values,
    indices.gather_as_slice,
    tidying.without_expand,
    tidying.without_widening,
    products.linear,
    products.with_bias,
    products.over_leading_axes,
    products.with_padding,
    formulas.activation,
    formulas.norm,
    exported.softmax,
    exported.swap_of_batches,
    exported.group_norm,
    formulas.with_affine,
    attention.from_parts,
    attention.simplified,
)
