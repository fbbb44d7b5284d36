"""The base of qedflow's data types."""

import functools
import hashlib

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """Immutable data. Unknown fields are ignored, so stored rows outlive a removed field."""

    model_config = ConfigDict(frozen=True, defer_build=True)


def compact(*kept: Frozen) -> None:
    """For data that is kept in bulk. Pydantic gives each object a set of field names, larger than itself."""
    # Sharing is safe: a frozen object never changes its set, and a copy gets a new one.
    for data in kept:
        object.__setattr__(data, "__pydantic_fields_set__", _shared(frozenset(data.model_fields_set)))


@functools.cache
def _shared(names: frozenset[str]) -> set[str]:
    return set(names)


def sha256(text: str) -> str:
    """The name of a text: the SHA-256 of the UTF-8 bytes that would be written to disk."""
    return hashlib.sha256(text.encode()).hexdigest()
