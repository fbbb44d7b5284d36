"""Replacing a file so that a reader, or a crash, sees the old one or the new one."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from qedflow.core.errors import DiskFullError, InputError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(f"There is no space to write {path}.") from error
        raise


@contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """For the place that the user named with ``--out``, where a refusal is bad input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {place}: {error.strerror}. Choose another --out.") from error


def make_folder(path: Path) -> None:
    """Create a folder that every user can read, whatever the umask."""
    if not path.is_dir():
        make_folder(path.parent)
        with naming_full_disk(path):
            path.mkdir(exist_ok=True)
        path.chmod(path.stat().st_mode | 0o755)


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.write(data)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """The file is readable by all: a contest's organisers copy it as an unprivileged user."""
    make_folder(path.parent)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with naming_full_disk(path), partial.open("wb") as file:
            os.fchmod(file.fileno(), 0o644)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
