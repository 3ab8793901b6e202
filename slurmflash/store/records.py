"""Versioned JSON records. Each kind is a struct whose `format` field defaults to its current version."""

from typing import TypeVar

import msgspec

from slurmflash.errors import DamagedError, NewerFormatError


class Record(msgspec.Struct, kw_only=True, frozen=True):
    format: int = 1


class _Version(msgspec.Struct):
    format: int


R = TypeVar("R", bound=Record)


def encode(record: Record) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def decode(kind: type[R], data: bytes | None, where: str) -> R:
    if data is None:
        raise DamagedError(f"{where} is missing")
    known = next(field.default for field in msgspec.structs.fields(kind) if field.name == "format")
    try:
        found = msgspec.json.decode(data, type=_Version).format
        if found > known:
            raise NewerFormatError(
                f"{where} has format {found}, but this slurmflash reads formats up to {known}; upgrade it"
            )
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError(f"{where} is damaged or not a slurmflash record ({error})") from None


def printable(text: str) -> str:
    """Text that JSON can hold, even where it came from a path that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
