"""What an importer is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ..dtypes import DType
from ..errors import GraphcError, listing


@dataclass(frozen=True)
class InputForm:
    """What `--input NAME=SHAPE[:DTYPE]` says. A word in the shape is a free dim."""

    shape: tuple[int | str, ...]
    dtype: DType | None = None


Scheme: TypeAlias = Any
Quantization: TypeAlias = Any
"""A `Linear` and a `Description` of `runtimes/files/quantized/description.py`, which the compiler may not import."""


@dataclass(frozen=True)
class Request:
    example_inputs: Any = None
    """Tensors by name, or in order. They give the sample sizes of free dims, and the check runs on them."""
    input_forms: Mapping[str, InputForm] = field(default_factory=dict)
    sample_sizes: Mapping[str, int] = field(default_factory=dict)
    """Those of the free dims in `input_forms`, where the user gave one."""
    dynamic_shapes: Any = None
    weights: Mapping[str, Any] | None = None
    from_tensors: Sequence[str] = ()
    to_tensors: Sequence[str] = ()
    name: str = ""
    """The model's name, where the source's path does not show it."""
    own_weights: bool = False
    """Whether `weights` were read from the source's folder, in which its own framework finds a checkpoint too."""
    quantization: Quantization | None = None
    float_weights: Mapping[str, Any] | None = None
    """For a quantised checkpoint: its weights as the float model would hold them."""
    traced: bool = False
    """Trace a decoder even if the Llama specs can follow it, so that its names are those of its quantised form."""

    def examples_by_name(self, names: Sequence[str]) -> dict[str, Any] | None:
        """`names` are those of the model's inputs, for examples that come in order."""
        given = self.example_inputs
        if given is None or isinstance(given, Mapping):
            return None if given is None else dict(given)
        given = given if isinstance(given, list | tuple) else [given]
        if len(given) != len(names):
            raise GraphcError(f"{len(given)} example inputs do not fit the model's inputs: {listing(names)}")
        return dict(zip(names, given, strict=True))

    def allow_only(self, source: str, *names: str) -> None:
        """Refuse an option that this kind of source has no use for."""
        for name, spelling in _SPELLINGS.items():
            if name not in names and _is_given(getattr(self, name)):
                raise GraphcError(f"{spelling} does not apply to {source}")


_SPELLINGS = {
    "example_inputs": "example_inputs (--inputs)",
    "input_forms": "--input",
    "dynamic_shapes": "dynamic_shapes",
    "weights": "--weights",
    "from_tensors": "--from-tensors",
    "to_tensors": "--to-tensors",
}


def _is_given(option: object) -> bool:
    return bool(option) if isinstance(option, dict | list | tuple) else option is not None


@dataclass(frozen=True)
class Original:
    """The model in its own framework, to check the spec against."""

    framework: str
    run: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    """From torch tensors to tensors or arrays, both by the spec's names."""
    inputs: Mapping[str, Any] | None = None
    """Inputs, and starting state, to check on as well as sampled ones."""
    takes_samples: bool = True
    """False if only `inputs` mean anything to it."""
    dtype: str | None = None
    """The default dtype to check the spec in, if not its own."""
    prompts: Mapping[str, Any] | None = None
    """For a companion spec: inputs of the main spec, which runs first and leaves the state that this one reads."""
    memory: int = 0
    """The bytes that loading it takes, if it is not loaded yet."""
    unfit: str = ""
    """Why it cannot check the spec, if so."""


@dataclass(frozen=True)
class Imported:
    spec: dict[str, Any]
    weights: Mapping[str, Any]
    """Arrays or tensors, which may be read on demand, under the keys that the spec looks up."""
    original: Original
    notes: Sequence[str] = ()
    """What the user should know of the translation. They are printed, and head the spec as comments."""
    companions: Mapping[str, Imported] = field(default_factory=dict)
    """More specs over the same weights, by the word that their file's name gains, such as `decode`."""
    in_place: bool = False
    """The spec reads the source's own checkpoint, so no weights are written. `weights` is empty if there is none."""
    caveats: Sequence[str] = ()
    """Those of the notes that say where the spec may differ from the model that the user has in mind."""
