"""The application that the commands add themselves to."""

from __future__ import annotations

from typing import Annotated

import typer

from ..compiler.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"graphc {VERSION}")
        raise typer.Exit


@app.callback()
def graphc(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show graphc's version.")
    ] = False,
) -> None:
    """Compile a model for accelerator backends, verify the result, and find the node that is wrong.

    A spec is a YAML or JSON file that describes a model. A target is a backend, such as torch, onnx or atb.

    \b
    Exit status:
      0  Success.
      1  A verification did not pass.
      2  A spec, a file or an option is wrong, or the target cannot run the model.
      3  A target or a device is missing, or crashed.
    """
