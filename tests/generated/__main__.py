"""Rewrites everything that is generated, and names each file that changed."""

import sys

from conformance.cases import refusals_file
from support import ROOT

from generated import fixtures, op_page, refusals, support_page
from graphc.compiler.targets import NAMES


def rewrite(path, text):
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.write_text(text, encoding="utf-8")
        print(f"Rewrote {path.relative_to(ROOT)}")


def main():
    rewrite(op_page.PAGE, op_page.text())
    for target in NAMES:
        rewrite(refusals_file(target), refusals.text(target))
    rewrite(support_page.PAGE, support_page.text())  # it reads those lists
    folders, problems = fixtures.store_missing(fixtures.FIXTURES)
    for folder in folders:
        print(f"Stored {folder.relative_to(ROOT)}")
    sys.exit("\n".join(f"error: {problem}" for problem in problems) or 0)


if __name__ == "__main__":
    main()
