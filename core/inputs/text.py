"""Text files, however an editor or a shell saved them."""

import codecs
import os
import re
import selectors
import stat
from collections.abc import Iterator
from pathlib import Path

from qedflow.core.errors import InputError

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_FORMATS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a ZIP archive or an Office document",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"{\\rtf1": "a rich-text document",
    b"\x1f\x8b": "a gzip archive",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
}
_SAMPLE = 4096
_PIECE = 1024 * 1024
_PIPE_SECONDS = 3.0
"""The wait for a writer to open a pipe. One that has may take as long as it likes."""
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
# Python's "surrogateescape" keeps each byte that is not UTF-8 as one of these code points.
_WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}
_WORD_OF_STRAY_BYTES = re.compile("[\udcc0-\udcff]{5}")


def read_text(path: Path, limit: int) -> str:
    """The text of a file of at most ``limit`` bytes, with ``\\n`` for every line ending."""
    return decode(read_bytes(path, limit), str(path))


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        return _read_within(path, limit)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file in it.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its mode.") from None


def _read_within(path: Path, limit: int) -> bytes:
    # Opening a named pipe would otherwise wait for ever for a writer.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if is_pipe := stat.S_ISFIFO(status.st_mode):
            with selectors.DefaultSelector() as selector:
                selector.register(file, selectors.EVENT_READ)
                selector.select(_PIPE_SECONDS)
        os.set_blocking(file.fileno(), True)
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        data = file.read(size or limit + 1) if size <= limit else b""
    if max(len(data), size) > limit:
        raise InputError(f"{path} is larger than the limit of {format_size(limit)}. Shorten or split it.")
    if is_pipe and not data:
        raise InputError(
            f"{path} is a pipe, and nothing was written to it. Start its writer, or name a file."
        )
    return data


def decode(data: bytes, where: str) -> str:
    """UTF-8, UTF-16 or UTF-32, marked or not, or else Windows-1252. ``where`` names it in errors."""
    for magic, kind in _FORMATS.items():
        if data.startswith(magic):
            sheet = "; save a spreadsheet as CSV UTF-8" if "Office" in kind else ""
            raise InputError(f"{where} is {kind}, not plain text. Give its text, saved as UTF-8{sheet}.")
    wide = _wide_encoding(data)
    try:
        text = data.decode(wide) if wide else _decode_narrow(data, where)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{where} is binary, or {error.encoding.upper()} text that is damaged at byte {error.start}. "
            "Save it again as UTF-8."
        ) from None
    sample = text[:_SAMPLE]
    if len(_CONTROL.findall(sample)) > max(2, len(sample) // 20):
        raise InputError(f"{where} is binary, not text. Give a plain-text file, saved as UTF-8.")
    # DOS tools end a file with Ctrl-Z.
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def decode_in_pieces(data: bytes, where: str) -> Iterator[str]:
    """Whole lines, with any endings. Decoded at once, a large log takes several times its size."""
    start = 0
    while start < len(data):
        end = len(data) if _wide_encoding(data) else data.find(b"\n", start + _PIECE) + 1 or len(data)
        yield (_decode_narrow if start else decode)(data[start:end], where)
        start = end


def format_size(size: int) -> str:
    """A limit as people say it, whether it was counted in thousands or in 1024s."""
    for megabyte in (1000 * 1000, 1024 * 1024):
        if size % megabyte == 0:
            return f"{size // megabyte} MB"
    return f"{size:,} bytes"


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # With no mark, the zero bytes of ASCII characters show the width and the order.
    sample = data[:_SAMPLE]
    if len(sample) >= 4:
        for top, middle, encoding in ((3, 2, "utf-32-le"), (0, 1, "utf-32-be")):
            if _zeros(sample[top::4]) == 1 and _zeros(sample[middle::4]) > 0.5:
                return encoding
    if len(sample) >= 2:
        even, odd = _zeros(sample[0::2]), _zeros(sample[1::2])
        if abs(even - odd) > 0.2:
            return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _zeros(column: bytes) -> float:
    return column.count(0) / len(column)


def _decode_narrow(data: bytes, where: str) -> str:
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        # Byte by byte, so that a UTF-8 file with one pasted Windows quote keeps its other characters.
        text = data.decode("utf-8", "surrogateescape")
    if _WORD_OF_STRAY_BYTES.search(text):
        raise InputError(f"{where} is binary, or text in a regional encoding. Save it again as UTF-8.")
    return text.translate(_WINDOWS_1252)
