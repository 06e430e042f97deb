"""Text that stays text in a spreadsheet and in Markdown."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_FORMULA = re.compile(r"(?![-+]?[\d.]+(e[-+]?\d+)?\Z)(\s*[-+=@]|[\t\r])")
# An underscore inside a word, and brackets that make no link, mean nothing in Markdown.
_MARKUP = re.compile(r"[\\|*`<&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]|(?<=https):|(?<=http):")


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    csv.writer(text := io.StringIO()).writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def aligned(rows: Sequence[Sequence[str]], left: int) -> str:
    """For a terminal. The first `left` columns are flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{'<' if place < left else '>'}{width}" for place, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, forms)) for row in rows)


def one_line(text: str) -> str:
    """With line breaks and control characters spelt out."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def markdown_text(text: object) -> str:
    return one_line(_MARKUP.sub(r"\\\g<0>", str(text)))
