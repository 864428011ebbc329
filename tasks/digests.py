"""Name data and files by their content."""

import ast
import hashlib
import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from quantlib.files import write_text

from .cache import cache_folder

_CHUNK_BYTES = 1 << 20
# A file's clock can tick this slowly, so a file this fresh could change again and keep its times.
_SETTLING_NS = 2 * 10**9


def of_data(*parts: Any) -> str:
    """Of anything that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())


def of_files(paths: Sequence[Path]) -> str:
    """Of the files' bytes, in order. Their names and times play no part."""
    return _remembered(_hash_bytes, paths)


def of_code(paths: Sequence[Path]) -> str:
    """Of Python files, without their comments, docstrings and layout."""
    return _remembered(_hash_syntax, paths)


def sha256(path: Path) -> str:
    return _remembered(_hash_sha256, [path])


def _remembered(hash_files: Callable[[Sequence[Path]], str], paths: Sequence[Path]) -> str:
    """Read files only when one may have changed. Unlike size and mtime, ctime and inode cannot be set back."""
    if not paths:
        return hash_files(paths)
    statuses = [path.stat() for path in paths]
    stamps = [(own.st_dev, own.st_ino, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for own in statuses]
    key = of_data(hash_files.__name__, sys.version, list(map(str, paths)), stamps)
    memo = cache_folder() / "digests" / key
    with suppress(OSError, ValueError):
        return json.loads(memo.read_text(encoding="utf-8"))
    has_settled = time.time_ns() - max(own.st_ctime_ns for own in statuses) > _SETTLING_NS
    digest = hash_files(paths)
    if has_settled:
        with suppress(OSError):  # a cache that cannot be written only costs time
            write_text(memo, json.dumps(digest))
    return digest


def _hash_bytes(paths: Sequence[Path]) -> str:
    from tqdm import tqdm

    whole = xxhash.xxh3_64()
    for path in tqdm(paths, "Reading files to identify them", leave=False, disable=None, delay=2):
        own = xxhash.xxh3_64()
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                own.update(chunk)
        whole.update(own.digest())
    return whole.hexdigest()


def _hash_sha256(paths: Sequence[Path]) -> str:
    with paths[0].open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_syntax(paths: Sequence[Path]) -> str:
    return of_data([_syntax(path.read_bytes()) for path in paths])


def _syntax(source: bytes) -> str:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a compiled module, or one whose import will say what is wrong
        return xxhash.xxh3_64_hexdigest(source)
    for node in ast.walk(tree):
        is_definition = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        if is_definition and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return ast.dump(tree)
