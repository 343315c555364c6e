"""An imported spec as the text of its file."""

from __future__ import annotations

import json
import textwrap

from ...spec.text.layout import as_yaml
from ..base import Imported


def spec_text(imported: Imported, *, as_json: bool) -> str:
    """The importer's notes head a YAML file as comments, and are the description of a JSON one."""
    if as_json:
        described = {"description": " ".join(imported.notes)} if imported.notes else {}
        return json.dumps(imported.spec | described, indent=1, ensure_ascii=False) + "\n"
    printable = ("".join(each if each.isprintable() else " " for each in note) for note in imported.notes)
    comments = "".join(f"# {line}\n" for note in printable for line in textwrap.wrap(note, 118))
    return comments + as_yaml(imported.spec)
