"""Structs as TOML files that people edit."""

import difflib
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from placedc.errors import CompileError
from placedc.plan.atomic import PathLike, replacing

Record = TypeVar("Record", bound=msgspec.Struct)


def read_toml(path: PathLike, kind: type[Record]) -> Record:
    """`kind` has a default for every field."""
    if not isinstance(path, str | os.PathLike):
        raise CompileError(f"expected the path of a TOML file, not {path!r}")
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        return msgspec.convert(_completed(table, kind(), ""), kind)
    except OSError as error:
        raise CompileError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise CompileError(f"{path} is not UTF-8 text, which TOML must be") from None
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, CompileError) as error:
        raise CompileError(f"{path}: {error}") from None


def write_toml(path: PathLike, record: msgspec.Struct, heading: str) -> None:
    comment = "".join(f"# {line}\n" for line in heading.splitlines())
    try:
        with replacing(path) as file:
            file.write(f"{comment}\n".encode() + msgspec.toml.encode(record))
    except OSError as error:
        raise CompileError(f"cannot write {path}: {error.strerror}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean `{close}`?" for close in difflib.get_close_matches(word, list(known), 1, 0.4))


def _completed(table: dict[str, Any], defaults: msgspec.Struct, prefix: str) -> dict[str, Any]:
    values = msgspec.structs.asdict(defaults)
    for key, value in table.items():
        if key not in values:
            raise CompileError(f"there is no key `{prefix}{key}`.{suggestion(key, values)}")
        if isinstance(values[key], dict) and isinstance(value, dict) and dict in map(type, value.values()):
            raise CompileError(f"in [{key}], a name with dots must be in quotes")
        is_nested = isinstance(values[key], msgspec.Struct) and isinstance(value, dict)
        values[key] = _completed(value, values[key], f"{prefix}{key}.") if is_nested else value
    return values
