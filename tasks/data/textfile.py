"""Read text, or columns from a CSV, TSV or JSONL file, as people save them."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

SEPARATORS = "\t,;|"
JSON_SUFFIXES = (".jsonl", ".ndjson")
_MAX_TITLE_LINES = 20

Row = dict[str, str]
# Sets of column names, of which a file must have one whole.
Wanted = Sequence[Sequence[str]]


class TextFile(NamedTuple):
    path: Path
    text: str  # with "\n" for every kind of line end
    encoding: str


class _Header(NamedTuple):
    data_line: int  # the first, counted from 0
    separator: str
    names: list[str]


def read_file(path: Path) -> TextFile:
    """In the encoding that a byte-order mark names, or else in UTF-8 where that is valid, or else in Windows-1252."""
    from bs4.dammit import UnicodeDammit

    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    text = io.StringIO(decoded.unicode_markup, newline=None).read()
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, which text does not. Save it as UTF-8 text.")
    return TextFile(path, text, str(decoded.original_encoding))


def read_rows(file: TextFile, wanted: Wanted, *, header: Sequence[str] = (), literal_quotes: bool = False) -> list[Row]:
    """Rows keyed by lower-case column name.

    `header` names the columns of a file that has no header line. `literal_quotes` says that quotes are text.
    """
    if file.path.suffix.lower() in JSON_SUFFIXES:
        rows = list(_json_rows(file, wanted))
    else:
        rows = _delimited_rows(file, wanted, header, literal_quotes)
    if not rows:
        raise ValueError(f"{file.path} has no rows.")
    return rows


def is_table(file: TextFile, wanted: Wanted) -> bool:
    """For a file whose name does not say: whether it starts with a header, or has tabs inside most lines."""
    lines = [line.strip() for line in file.text.split("\n") if line.strip()]
    for header in _possible_headers(lines[:1]):
        if len(header.names) > 1 and _has_columns(header.names, wanted):
            return True
    return 2 * sum("\t" in line for line in lines) > len(lines)


def _has_columns(names: Sequence[str], wanted: Wanted) -> bool:
    return any(set(columns) <= set(names) for columns in wanted)


def _describe(wanted: Wanted) -> str:
    return " or ".join(" + ".join(columns) for columns in wanted)


def _json_rows(file: TextFile, wanted: Wanted) -> Iterator[Row]:
    for number, line in enumerate(file.text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = {key.strip().lower(): _cell(value) for key, value in json.loads(line).items() if value is not None}
        except (json.JSONDecodeError, AttributeError) as error:
            raise ValueError(f"{file.path}, line {number}: not a JSON object.") from error
        if not _has_columns(list(row), wanted):
            raise ValueError(f"{file.path}, line {number}: expected the keys {_describe(wanted)}, or data.text=KEY.")
        yield row


def _cell(value: Any) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)


def _cells(lines: Sequence[str], separator: str, **options: bool | int) -> Any:
    # The limit, which is global, guards against an unclosed quote in a stream. Here the whole text is in memory.
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines)) + len(lines)))
    return csv.reader((f"{line}\n" for line in lines), delimiter=separator, **options)  # type: ignore[arg-type]


def _possible_headers(lines: list[str]) -> list[_Header]:
    """Each of the first lines, split at each separator."""
    filled = [number for number, line in enumerate(lines) if line.strip()]
    headers = []
    for number in filled[:_MAX_TITLE_LINES]:
        for separator in SEPARATORS:
            cells = next(_cells([lines[number]], separator, skipinitialspace=True))
            headers.append(_Header(number + 1, separator, [cell.strip().lower() for cell in cells]))
    return headers


def _find_header(file: TextFile, lines: list[str], wanted: Wanted, implied: Sequence[str]) -> _Header:
    headers = _possible_headers(lines)
    for header in headers:
        if _has_columns(header.names, wanted):
            return header
    for header in headers:
        if len(header.names) == len(implied):
            return _Header(header.data_line - 1, header.separator, list(implied))
    raise ValueError(
        f"{file.path} has no header line with the columns {_describe(wanted)}. "
        "Add one, or name your own column with data.text=NAME."
    )


def _delimited_rows(file: TextFile, wanted: Wanted, implied: Sequence[str], literal_quotes: bool) -> list[Row]:
    lines = file.text.split("\n")
    header = _find_header(file, lines, wanted, implied)
    if repeated := [name for name in header.names if name and header.names.count(name) > 1]:
        raise ValueError(f"{file.path} has two columns named {repeated[0]!r}.")
    if len(header.names) == 1 and file.path.suffix.lower() == ".csv":
        header = header._replace(separator=",")
    if header.separator != "\t":
        return _parse(file, lines, header, csv.QUOTE_MINIMAL)
    if literal_quotes:
        return _parse(file, lines, header, csv.QUOTE_NONE)
    return _parse_tabbed(file, lines, header)


def _parse_tabbed(file: TextFile, lines: list[str], header: _Header) -> list[Row]:
    """Spreadsheets and pandas quote a TSV's fields as in a CSV. In most other TSV files a quote is just text."""
    try:
        quoted = _parse(file, lines, header, csv.QUOTE_MINIMAL)
    except ValueError:
        return _parse(file, lines, header, csv.QUOTE_NONE)
    try:
        literal = _parse(file, lines, header, csv.QUOTE_NONE)
    except ValueError:
        return quoted
    # Where every line is a whole row, a quote that seems to run over several lines has swallowed them.
    has_swallowed_rows = len(quoted) < len(literal) and len(header.names) > 1
    return literal if has_swallowed_rows else quoted


def _parse(file: TextFile, lines: list[str], header: _Header, quoting: int) -> list[Row]:
    reader = _cells(lines[header.data_line :], header.separator, quoting=quoting, strict=True, skipinitialspace=True)
    width, rows = len(header.names), []
    try:
        for cells in reader:
            if not "".join(cells).strip():
                continue
            if len(cells) < width or "".join(cells[width:]).strip():
                raise csv.Error(f"{len(cells)} fields where the header has {width}")
            rows.append(dict(zip(header.names, cells, strict=False)))
    except csv.Error as error:
        raise ValueError(f"{file.path}, line {header.data_line + reader.line_num}: {error}.") from error
    return rows
