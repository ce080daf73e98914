"""Structs as TOML files that people edit."""

import io
import os
import re
import typing
from typing import Any

import msgspec

from placedc.errors import CompileError, suggestion
from placedc.plan.atomic import saving
from placedc.plan.paths import PathLike

MAX_TOML_BYTES = 16 << 20


def read_toml[Record: msgspec.Struct](path: PathLike, kind: type[Record]) -> Record:
    """`kind` has a default for every field."""
    import tomllib  # which loading a plan does not need

    if not isinstance(path, str | os.PathLike):
        raise CompileError(f"expected the path of a TOML file, not {path!r}")
    try:
        with open(path, "rb") as file:
            if len(data := file.read(MAX_TOML_BYTES + 1)) > MAX_TOML_BYTES:
                raise CompileError(f"it is larger than the limit of {MAX_TOML_BYTES >> 20} MiB")
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
        return msgspec.convert(_completed(tomllib.loads(text), kind(), ""), kind)
    except OSError as error:
        raise CompileError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise CompileError(f"{path} is not UTF-8 text, which TOML must be") from None
    except tomllib.TOMLDecodeError as error:
        # As Python writes it, which shows a character that only looks like a space.
        lines = (
            text.split("\n")[int(number) - 1] for number in re.findall(r"at line (\d+), column \d+\)$", str(error))
        )
        raise CompileError(f"{path}: {error}" + "".join(f"\n    {line[:200]!r}" for line in lines)) from None
    except (ValueError, RecursionError, msgspec.ValidationError, CompileError) as error:
        raise CompileError(f"{path}: {error}") from None


def write_toml(path: PathLike, record: msgspec.Struct, heading: str) -> None:
    comment = "".join(f"# {line}\n" for line in heading.splitlines())
    with saving(path, CompileError) as file:
        file.write(f"{comment}\n".encode() + msgspec.toml.encode(record))


def _completed(table: dict[str, Any], defaults: msgspec.Struct, prefix: str) -> dict[str, Any]:
    values = msgspec.structs.asdict(defaults)
    for key, value in table.items():
        if key not in values:
            raise CompileError(f"there is no key `{prefix}{key}`.{suggestion(key, values)}")
        if isinstance(values[key], dict) and isinstance(value, dict):
            _check_names(key, value, defaults)
        is_nested = isinstance(values[key], msgspec.Struct) and isinstance(value, dict)
        values[key] = _completed(value, values[key], f"{prefix}{key}.") if is_nested else value
    return values


def _check_names(key: str, table: dict[str, Any], parent: msgspec.Struct) -> None:
    """msgspec would say that a value has the wrong type, but not whose it is."""
    wanted = typing.get_args(typing.get_type_hints(type(parent))[key])[1]
    for name, value in table.items():
        if not name:
            raise CompileError(f"in [{key}], a name is empty")
        if isinstance(value, dict):
            raise CompileError(f"in [{key}], a name with dots must be in quotes")
        if type(value) is not wanted:
            advice = " If it is a setting, it goes above the first [table]." * (name in parent.__struct_fields__)
            kind = "text in quotes" if wanted is str else "a whole number"
            raise CompileError(f"in [{key}], `{name}` must be {kind}, not {value!r}.{advice}")
