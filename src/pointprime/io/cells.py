"""The lines, records and cells of delimited text.

A record is one line, or several if a quoted cell contains line breaks. A separator of None means
any run of whitespace.
"""

import io
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from pathlib import Path

from pointprime.errors import PointprimeError

BLOCK_SIZE = 1 << 18  # characters that are read at a time
MAX_RECORD_LENGTH = 1 << 16  # characters
BOM = "\ufeff"

_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?((\d+([.,]\d+|\.)?|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.I | re.A
)
_MISSING_VALUES = frozenset(("", "-", "na", "n/a", "#n/a", "null", "none", "\\n"))
_QUOTED = r'"(?:[^"]|"")*+"'
_QUOTED_CELL = re.compile(_QUOTED)
_LINE_BREAK = re.compile(r"\r\n?|\n")
_FILLER = ' \t\r\n\f\v,;|"\x1a\xa0'  # \x1a is the DOS end-of-file mark


def is_number(cell: str) -> bool:
    """Return True for a number with a decimal point or a decimal comma."""
    return bool(_NUMBER.fullmatch(cell))


def parse_number(cell: str) -> float:
    """Return the value of a cell for which `is_number` is True."""
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def is_missing(cell: str) -> bool:
    """Return True for an empty cell, and for the no-data marks of R, SQL and spreadsheets."""
    return cell.lower() in _MISSING_VALUES


def strip_filler(record: str) -> str:
    """Strip whitespace, separators and quotes. The result is empty for a row of empty cells."""
    return record.strip(_FILLER)


@cache
def _compile_cell_pattern(separator: str) -> re.Pattern[str]:
    escaped = re.escape(separator)
    return re.compile(rf"{escaped}((?: *{_QUOTED})?+[^{escaped}]*+)")


def split_raw_cells(text: str, separator: str | None) -> list[str]:
    """Split a record without its line ending into cells that keep their quotes and padding.

    With whitespace as the separator, each cell includes the whitespace before it.
    """
    if separator is None:
        return re.findall(rf"\s*+(?:{_QUOTED}(?!\S)|\S++)", text.rstrip())
    if '"' not in text:
        return text.split(separator)
    return _compile_cell_pattern(separator).findall(separator + text)


def split_cells(record: str, separator: str | None) -> list[str]:
    """Split a record into cells, without their quotes and padding."""
    if '"' not in record:
        return [cell.strip() for cell in record.split(separator)]
    cells = (cell.strip() for cell in split_raw_cells(record, separator))
    return [
        cell[1:-1].replace('""', '"').strip() if _QUOTED_CELL.fullmatch(cell) else cell
        for cell in cells
    ]


def read_line_blocks(path: Path, offset: int = 0) -> Iterator[list[str]]:
    """Yield lists of lines with their endings, from the byte `offset`, without a leading BOM.

    Bytes that are not UTF-8 become surrogates, which `encode_text` restores.
    """
    with path.open("rb") as binary:
        binary.seek(offset)
        with io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape", newline="") as stream:
            while text := stream.read(BLOCK_SIZE):
                text += stream.readline(MAX_RECORD_LENGTH)
                lines = io.StringIO(text, newline="").readlines()
                if max(map(len, lines)) >= MAX_RECORD_LENGTH:
                    raise PointprimeError(
                        f"{path}: has a line of over {MAX_RECORD_LENGTH:,} characters, so it is "
                        "damaged or not a table. Export it with one row per line."
                    )
                yield lines


def encode_text(text: str) -> bytes:
    """Encode text from `read_line_blocks` to its original bytes."""
    return text.encode("utf-8", "surrogateescape")


def _is_one_record(lines: list[str], separator: str | None) -> bool:
    """Return True if all the line breaks between `lines` are inside quoted cells."""
    text = "".join(lines).rstrip("\r\n")
    cells = (cell.strip() for cell in split_raw_cells(text, separator))
    line_break_count = 0
    for cell in filter(_QUOTED_CELL.fullmatch, cells):
        parts = _LINE_BREAK.split(cell[1:-1])
        inner_cells = (inner.strip() for part in parts for inner in part.split(separator))
        # Two stray quotes, such as ditto marks, enclose coordinates. Joining would lose a point.
        if sum(map(is_number, inner_cells)) < 3:
            line_break_count += len(parts) - 1
    return line_break_count == len(lines) - 1 and len(text) < MAX_RECORD_LENGTH


def join_records(
    line_blocks: Iterable[list[str]], separator: str | None
) -> Iterator[tuple[int, list[str]]]:
    """Yield lists of records, each with the zero-based index of its first line.

    A record of several lines is alone in its list, so line indices within a list are consecutive.
    """
    line_index = 0
    lines: list[str] = []
    for block in chain(line_blocks, [[]]):
        lines = lines + block
        start = 0
        open_index = None  # the last line with an unpaired quote
        if '"' in "".join(lines):
            for index in [index for index, line in enumerate(lines) if line.count('"') % 2]:
                if open_index is None or not _is_one_record(
                    lines[open_index : index + 1], separator
                ):
                    open_index = index
                    continue
                if start < open_index:
                    yield line_index + start, lines[start:open_index]
                yield line_index + open_index, ["".join(lines[open_index : index + 1])]
                start = index + 1
                open_index = None
        end = len(lines)
        if block and open_index is not None:
            may_close = sum(map(len, lines[open_index:])) < MAX_RECORD_LENGTH
            end = open_index if may_close else end
        if start < end:
            yield line_index + start, lines[start:end]
        line_index += end
        lines = lines[end:]
