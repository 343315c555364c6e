"""Lets the transformers library load a model, without its progress bars and tables."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any


def from_pretrained(kind: Any, folder: Path | None, config: Any, dtype: Any, **options: Any) -> tuple[Any, Any]:
    """The model, and the library's report of the keys that are missing, unexpected or of another shape."""
    import transformers

    library: Any = transformers
    logging = library.logging
    shows_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    options["dtype" if release() >= (4, 56) else "torch_dtype"] = dtype
    options["generation_config"] = library.GenerationConfig()  # the folder's own has no bearing on the logits
    try:
        model, report = kind.from_pretrained(folder, config=config, output_loading_info=True, **options)
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()
    return model.eval(), report


def release() -> tuple[int, ...]:
    import transformers

    return tuple(map(int, re.findall(r"\d+", transformers.__version__)[:3]))
