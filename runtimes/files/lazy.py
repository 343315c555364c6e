"""Mappings of tensors that hold none of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

Headers = Mapping[str, tuple[str, tuple[int, ...]]]
"""The name of the dtype and the shape, for the tensors where they are known without reading."""


class Lazy(Mapping[str, Any]):
    """Tensors that are made or read each time that they are asked for."""

    def __init__(self, readers: Mapping[str, Callable[[], Any]], headers: Headers | None = None) -> None:
        self.readers, self.headers = readers, headers or {}

    def __getitem__(self, name: str) -> Any:
        return self.readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


def merged(*sources: Mapping[str, Any]) -> Lazy:
    """One lazy mapping of them all. A later source wins."""
    owners = {name: source for source in sources for name in source}
    headers = {name: header for name, source in owners.items() if (header := _header(source, name))}
    return Lazy({name: partial(source.__getitem__, name) for name, source in owners.items()}, headers)


def _header(source: Mapping[str, Any], name: str) -> tuple[str, tuple[int, ...]] | None:
    return source.headers.get(name) if isinstance(source, Lazy) else None


def copied(source: Mapping[str, Any]) -> Lazy:
    """Tensors that may be mapped from a file, as copies that no later change to the file can reach."""
    return Lazy({name: partial(lambda name: source[name].clone(), name) for name in source})


def picked(source: Mapping[str, Any], keys: Mapping[str, str]) -> Lazy:
    """Some tensors of the source. `keys` has, for each name here, the key there."""
    return Lazy({name: partial(source.__getitem__, key) for name, key in keys.items()})
