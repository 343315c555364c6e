"""Integers of 4 and 8 bits in wider words. The ops' layout has two 4-bit values in a byte, the even one low."""

from __future__ import annotations

import torch
from torch import Tensor


def unpacked(packed: Tensor, bits: int) -> Tensor:
    """From the ops' layout, one int8 for each value along the last axis."""
    return packed if bits == 8 else torch.stack(((packed << 4) >> 4, packed >> 4), -1).flatten(-2)


def packed(values: Tensor, bits: int) -> Tensor:
    """The reverse of `unpacked`."""
    return (values if bits == 8 else (values[..., ::2] & 15) | (values[..., 1::2] << 4)).contiguous()


def from_words(words: Tensor, bits: int) -> Tensor:
    """The ops' layout, from int32 words of unsigned values, the lowest first. Half of the range is subtracted."""
    flat = words.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    return flat.bitwise_xor_(0x80 if bits == 8 else 0x88).view(torch.int8).view(len(words), -1)


def values_of_words(words: Tensor, bits: int) -> Tensor:
    return unpacked(from_words(words, bits), bits)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)
