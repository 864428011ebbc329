"""Read columns from a CSV, TSV or JSONL file as people save them."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

SEPARATORS = "\t,;|"
_MAX_TITLE_LINES = 20
_ESCAPED_FIELD = re.compile(r'"(?:[^"]*"")+[^"]*"')


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def read_rows(
    path: Path, wanted: Sequence[Sequence[str]], *, header: Sequence[str] = (), literal_quotes: bool = False
) -> list[dict[str, str]]:
    """Rows keyed by lower-case column name, from a file that has every column of one of the `wanted` sets.

    `header` names the columns of a file that has no header line. In a tab-separated file quotes are text, except
    that a field escaped the way spreadsheets do it is unescaped unless `literal_quotes` is set.
    """
    text = read_text(path)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        rows = list(_json_rows(path, text, wanted))
    else:
        rows = list(_delimited_rows(path, text.split("\n"), wanted, header, literal_quotes))
    if not rows:
        raise ValueError(f"{path} has no rows.")
    return rows


def _has_columns(names: Sequence[str], wanted: Sequence[Sequence[str]]) -> bool:
    return any(set(columns) <= set(names) for columns in wanted)


def _describe(wanted: Sequence[Sequence[str]]) -> str:
    return " or ".join(" + ".join(columns) for columns in wanted)


def _json_rows(path: Path, text: str, wanted: Sequence[Sequence[str]]) -> Iterator[dict[str, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = {key.lower(): str(value) for key, value in json.loads(line).items() if value is not None}
        except (json.JSONDecodeError, AttributeError) as error:
            raise ValueError(f"{path}, line {number}: not a JSON object.") from error
        if not _has_columns(list(row), wanted):
            raise ValueError(f"{path}, line {number}: expected the keys {_describe(wanted)}.")
        yield row


def _find_header(
    path: Path, lines: list[str], wanted: Sequence[Sequence[str]], header: Sequence[str]
) -> tuple[int, str, list[str]]:
    """The first line of data, the separator and the column names."""
    filled = [(number, line) for number, line in enumerate(lines) if line.strip()][:_MAX_TITLE_LINES]
    splits = [
        (number, mark, next(csv.reader([line], delimiter=mark))) for number, line in filled for mark in SEPARATORS
    ]
    for number, mark, cells in splits:
        if _has_columns(names := [cell.strip().lower() for cell in cells], wanted):
            return number + 1, mark, names
    for number, mark, cells in splits:
        if header and len(cells) == len(header):
            return number, mark, list(header)
    raise ValueError(f"{path} has no header line with the columns {_describe(wanted)}.")


def _delimited_rows(
    path: Path, lines: list[str], wanted: Sequence[Sequence[str]], header: Sequence[str], literal_quotes: bool
) -> Iterator[dict[str, str]]:
    start, separator, names = _find_header(path, lines, wanted, header)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]!r}.")
    if len(names) == 1 and path.suffix.lower() == ".csv":
        separator = ","
    is_tabbed = separator == "\t"
    quoting = csv.QUOTE_NONE if is_tabbed else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=separator, quoting=quoting, strict=True)  # type: ignore[arg-type]
    try:
        for cells in reader:
            if not "".join(cells).strip():
                continue
            if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                raise csv.Error(f"{len(cells)} fields where the header has {len(names)}")
            if is_tabbed and not literal_quotes:
                cells = [cell[1:-1].replace('""', '"') if _ESCAPED_FIELD.fullmatch(cell) else cell for cell in cells]
            yield dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise ValueError(f"{path}, line {start + reader.line_num}: {error}.") from error
