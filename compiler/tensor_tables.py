"""Reads the tables of tensors that go with a frozen TensorFlow graph, however a spreadsheet saved them."""

from __future__ import annotations

import csv
import io
import json
import re
from pathlib import Path
from typing import NamedTuple

from .errors import GraphcError, Span, suggest

DTYPES = ("float32", "float16", "bfloat16", "float64", "int8", "uint8", "int32", "int64", "bool", "string")
_SPELLINGS = {"float": "float32", "half": "float16", "double": "float64", "str": "string"}
_FREE = ("none", "-1", "?")
_HEADINGS = (r"(tensor|node|input|output)?name|tensor", r"(tensor)?shape|dims", r"(tensor|data|d)?type")
_EXAMPLE = 'after a header, a row is like 0,x:0,"[None,20]",float32'


class Listed(NamedTuple):
    name: str
    shape: tuple[int | None, ...]
    """None stands for the batch size."""
    dtype: str
    span: Span


class _Row(NamedTuple):
    cells: list[str]
    span: Span


def read_table(path: Path) -> list[Listed]:
    """Each row has a tensor's name, its shape and its dtype. Titles above the table and other columns are skipped."""
    rows, columns = _table(path)
    if not rows:
        raise GraphcError(f"{path} lists no tensor: {_EXAMPLE}")
    return [_listed(row, columns) for row in rows]


def read_names(path: Path) -> list[str]:
    """A row needs no shape or dtype for this. Where nothing shows the name's column, it is the second."""
    rows, columns = _table(path)
    names = []
    for row in rows:
        found = None if columns else _by_content(row)
        names += found[:1] if found else row.cells[columns[0] if columns else 1 :][:1]
    return [name for name in names if name]


def _table(path: Path) -> tuple[list[_Row], list[int] | None]:
    """The rows that list tensors, and the columns that a header gives."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise GraphcError(f"cannot read {path}: {error.strerror}") from None
    # Names of tensors are ASCII, so a header in any other encoding does no harm.
    lines = io.StringIO(content.decode(json.detect_encoding(content), "replace"), newline=None).readlines()
    readings = [_rows(path, lines, delimiter) for delimiter in ",;\t"]
    for rows in readings:
        for position, row in enumerate(rows):
            if (columns := _header(row.cells)) and rows[position + 1 :]:
                return rows[position + 1 :], columns
    rows = max(readings, key=lambda rows: sum(map(_is_data, rows)))
    first = next((position for position, row in enumerate(rows) if _is_data(row)), 1)
    return rows[first:], None


def _rows(path: Path, lines: list[str], delimiter: str) -> list[_Row]:
    reader, rows, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [], 0
    try:
        for read in reader:
            cells: list[str] = []
            for cell in map(str.strip, read):
                if cells and re.fullmatch(r"[\[(][^\])]*", cells[-1]):  # without quotes, a shape spreads over cells
                    cells[-1] += f",{cell}"
                else:
                    cells.append(cell)
            line = lines[start].rstrip("\n")
            if "".join(cells).strip(" \t,;") and not line.startswith(("```", "sep=")):
                rows.append(_Row(cells, Span(str(path), start + 1, 1, len(line), line)))
            start = reader.line_num
    except csv.Error as error:
        raise GraphcError(f"this is not a CSV table: {error}", Span(str(path), start + 1, 1)) from None
    return rows


def _header(cells: list[str]) -> list[int] | None:
    """The columns of the name, the shape and the dtype, if this row names all three."""
    words = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    found = [[column for column, word in enumerate(words) if re.fullmatch(heading, word)] for heading in _HEADINGS]
    return [columns[0] for columns in found] if all(len(columns) == 1 for columns in found) else None


def _is_data(row: _Row) -> bool:
    return len(row.cells) > 2 and any(cell.startswith(("[", "(")) or _dtype(cell) in DTYPES for cell in row.cells)


def _by_content(row: _Row) -> list[str] | None:
    """With no header that is understood, brackets show the shape, and the index is a number."""
    cells = [cell for cell in row.cells if cell and not re.fullmatch(r"\d+(\.0)?", cell)]
    shape = next((cell for cell in cells if cell.startswith(("[", "("))), None)
    others = [cell for cell in cells if cell != shape]
    dtype = next((cell for cell in reversed(others) if _dtype(cell) in DTYPES), others[-1] if others else "")
    if dtype:
        others.remove(dtype)
    names = [cell for cell in others if re.search(r":\d+$", cell)] or others
    return None if shape is None or len(names) != 1 else [names[0], shape, dtype]


def _dtype(cell: str) -> str:
    written = cell.lower().removeprefix("tf.").removeprefix("dt_")
    return _SPELLINGS.get(written, written)


def _listed(row: _Row, columns: list[int] | None) -> Listed:
    cells, span = row
    if columns and (len(cells) <= max(columns) or not cells[columns[0]]):
        raise GraphcError("a row has a tensor's name, a shape and a dtype", span)
    if not (found := [cells[column] for column in columns] if columns else _by_content(row)):
        raise GraphcError("cannot tell the columns apart; head them name, shape and dtype", span)
    name, shape, dtype = found
    if (known := _dtype(dtype)) not in DTYPES:
        raise GraphcError(f"unknown dtype '{dtype}'" + suggest(known, DTYPES, list_up_to=len(DTYPES)), span)
    inside = re.match(r"[\[(](.*?)[\])]", shape)
    sizes = [size.strip().lower() for size in inside[1].split(",") if size.strip()] if inside else []
    if not inside or not all(size in _FREE or re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        raise GraphcError(f"cannot read the shape '{shape}'; write it as [None,20], or []", span)
    return Listed(tensor_name(name), tuple(None if size in _FREE else int(size) for size in sizes), known, span)


def tensor_name(name: str) -> str:
    return name if ":" in name else f"{name}:0"
