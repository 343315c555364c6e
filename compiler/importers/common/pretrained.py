"""Lets the transformers library load a model, without its progress bars and tables."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def silent_library() -> Iterator[Any]:
    import transformers

    library: Any = transformers
    logging = library.logging
    shows_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield library
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()


def from_pretrained(kind: Any, folder: Path | None, config: Any, dtype: Any, **options: Any) -> tuple[Any, Any]:
    """The model, and the library's report of the keys that are missing, unexpected or of another shape."""
    options["dtype" if release() >= (4, 56) else "torch_dtype"] = dtype
    with silent_library() as library:
        options["generation_config"] = library.GenerationConfig()  # the folder's own has no bearing on the logits
        model, report = kind.from_pretrained(folder, config=config, output_loading_info=True, **options)
    return model.eval(), report


def release() -> tuple[int, ...]:
    import transformers

    return tuple(map(int, re.findall(r"\d+", transformers.__version__)[:3]))
