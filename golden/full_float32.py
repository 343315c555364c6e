"""Keeps the caller's torch settings from shortening the golden's float32 arithmetic."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Shorter products would make the draws err more than a correct kernel does, and so would widen the limits."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if _onednn_may_shorten():  # no other CPU library follows those settings, and they stay as the caller set them
            stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
            setattr(torch.backends.mkldnn, "enabled", False)  # noqa: B010 - torch declares it as a descriptor
        yield


def _onednn_may_shorten() -> bool:
    """torch 2.9 and later have a setting for each kind of op, and may refuse to give the older single setting."""
    if kinds := [kind for name in ("matmul", "conv") if (kind := getattr(torch.backends.mkldnn, name, None))]:
        return any(kind.fp32_precision not in ("none", "ieee") for kind in kinds)
    return torch.get_float32_matmul_precision() != "highest"
