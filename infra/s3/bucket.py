"""S3 as qedflow needs it: whole objects under one prefix, with bounded waits and plain errors."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from qedflow.core.clock import retry
from qedflow.core.errors import InputError, QedflowError
from qedflow.core.threads import in_parallel

_ADDRESS = re.compile(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:/(.*))?")
_AT_ONCE = 8
_CHUNK_BYTES = 256 * 1024
_CONFLICT = "ConditionalRequestConflict"
"""Another write to the name was under way, and may have failed too."""
_ADVICE = {
    "NoSuchBucket": "there is no such bucket. Create it, or check the address",
    "AccessDenied": "access is denied. Check the role's or the user's policy for this prefix",
    "InvalidAccessKeyId": "AWS does not know the access key. Check the credentials",
    "SignatureDoesNotMatch": "the secret key is wrong. Check the credentials",
    "ExpiredToken": "the credentials have expired. Renew them",
}

T = TypeVar("T")
U = TypeVar("U")


class S3Error(QedflowError):
    """S3 refused a request or gave no answer. It says nothing about what the bucket holds."""


class S3OutageError(S3Error):
    """No answer, or a fault of S3's own: the same request may work later."""


def is_s3(address: object) -> bool:
    return str(address).lower().startswith("s3:/")


@dataclass(frozen=True)
class S3Location:
    bucket: str
    key: str
    """An object's key or a prefix, with no slash at either end."""

    @classmethod
    def parse(cls, address: str) -> Self:
        found = _ADDRESS.fullmatch(address)
        if found is None:
            raise InputError(f"{address!r} is not an S3 address. Write s3://BUCKET/PATH, in lower case.")
        return cls(found[1], (found[2] or "").strip("/"))

    def __truediv__(self, name: str) -> "S3Location":
        return S3Location(self.bucket, "/".join(part for part in (self.key, name) if part))

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".rstrip("/")


class Bucket:
    """The objects under a location, by their names relative to it. Threads may share one."""

    def __init__(self, location: S3Location) -> None:
        import boto3
        from botocore.config import Config

        self.location = location
        self.progress = 0
        """It changes with each page of a listing and each chunk of an object, which a trickle never fills."""
        config = Config(
            connect_timeout=5, read_timeout=15, retries={"mode": "standard", "total_max_attempts": 2}
        )
        with self._explaining("reach", ""):
            self._client = boto3.Session().client("s3", config=config)

    def get(self, name: str) -> bytes | None:
        """None only if S3 says that there is no such object."""
        with self._explaining("read", name):
            try:
                reply = self._client.get_object(Bucket=self.location.bucket, Key=self._key(name))
            except self._client.exceptions.NoSuchKey:
                return None
            return b"".join(self._counted(reply["Body"].iter_chunks(_CHUNK_BYTES)))

    def put(self, name: str, data: bytes) -> None:
        with self._explaining("write", name):
            self._client.put_object(Bucket=self.location.bucket, Key=self._key(name), Body=data)

    def put_if_absent(self, name: str, data: bytes) -> bool:
        """False if the name is taken, perhaps by this very write, whose first reply was lost."""
        put = partial(self._client.put_object, Bucket=self.location.bucket, Key=self._key(name), Body=data)
        with self._explaining("write", name):
            try:
                retry(partial(put, IfNoneMatch="*"), lambda e: _code(e) == _CONFLICT, 6, waits=(0.05, 0.8))
            except self._client.exceptions.ClientError as error:
                if _code(error) != "PreconditionFailed":
                    raise
                return False
        return True

    def delete(self, name: str) -> None:
        with self._explaining("delete", name):
            self._client.delete_object(Bucket=self.location.bucket, Key=self._key(name))

    def list(self, under: str = "") -> list[str]:
        """The names that start with ``under``, in order."""
        root = f"{self.location.key}/" if self.location.key else ""
        with self._explaining("list", under):
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self.location.bucket, Prefix=root + under
            )
            items = (item for page in self._counted(pages) for item in page.get("Contents", ()))
            return sorted(item["Key"][len(root) :] for item in items)

    def _counted(self, pieces: Iterable[T]) -> Iterator[T]:
        for piece in pieces:
            self.progress += 1
            yield piece

    def _key(self, name: str) -> str:
        return (self.location / name).key

    @contextmanager
    def _explaining(self, verb: str, name: str) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, NoCredentialsError
        from botocore.exceptions import ConnectionError as NoConnectionError

        start = f"Cannot {verb} {self.location / name}"
        try:
            yield
        except NoCredentialsError as error:
            raise S3Error(f"{start}: there are no AWS credentials. Set AWS_PROFILE, or the keys.") from error
        except ClientError as error:
            code = _code(error)
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            passing = status >= 500 or code == _CONFLICT
            kind = S3OutageError if passing else S3Error
            raise kind(f"{start}: {_ADVICE.get(code, f'S3 answered {code}')}.") from error
        except (NoConnectionError, HTTPClientError) as error:
            raise S3OutageError(f"{start}: S3 does not answer.") from error
        except (BotoCoreError, ValueError) as error:  # A malformed endpoint is a ValueError.
            raise S3Error(f"{start}: {str(error).rstrip('.')}.") from error


def _code(error: BaseException) -> str:
    return str((getattr(error, "response", None) or {}).get("Error", {}).get("Code", "an error"))


def path_within(folder: Path, name: str) -> Path | None:
    """Where an object of this name belongs, or None for a name that would lead out of the folder."""
    parts = name.split("/")
    if any(part in ("", ".", "..") or "\0" in part or len(part.encode()) > 230 for part in parts):
        return None
    path = folder.joinpath(*parts)
    return path if path.resolve().is_relative_to(folder.resolve()) else None


def side_by_side(request: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Like ``map``, a few at a time. None starts after a failure."""
    waiting = list(enumerate(items))
    shared, done = iter(waiting), {}

    def work(_: object) -> None:
        try:
            for number, item in shared:
                done[number] = request(item)
        finally:
            waiting.clear()

    in_parallel(work, waiting[:_AT_ONCE])
    return [done[number] for number in sorted(done)]
