"""docs/ops.md, from the ops' definitions."""

import inspect

from support import ROOT

from graphc.compiler.ops import OPS

PAGE = ROOT / "docs" / "ops.md"
HEAD = """# Ops

Each op has PyTorch's meaning, unless stated. Axes may be negative, and `?` marks an optional operand or attribute.
Of several words, the first is the default. In half precision a composite op computes in float32 and rounds once.
What depends on constants alone is folded at build time.
[support.md](support.md) says which target takes which op.

This page is generated. To rewrite it: `make generated`.

| Op | Operands | Attributes, with their defaults | Meaning |
|---|---|---|---|
"""


def attribute(name, field):
    words = [word for word in getattr(field.annotation, "__args__", ()) if isinstance(word, str)]
    if field.is_required() or field.default is None:
        return f"`{name}`" + ("" if field.is_required() else "?")
    default = field.default[0] if isinstance(field.default, tuple) else field.default
    return f"`{name}` {' or '.join(words) or str(default).lower()}"


def text():
    rows = []
    for name, op in sorted(OPS.items()):
        attributes = [attribute(key, field) for key, field in op.model_fields.items() if key not in op.internal]
        meaning = " ".join(inspect.getdoc(op).split()).replace("|", "\\|")
        rows.append(f"| `{name}` | {', '.join(op.operands)} | {', '.join(attributes)} | {meaning} |\n")
    return HEAD + "".join(rows)
