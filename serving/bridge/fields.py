"""Reading the JSON of a request, so that whatever is refused is refused by name."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from qedflow.core.errors import UntranslatableError
from qedflow.core.frozen import Frozen

M = TypeVar("M", bound=BaseModel)
UNKNOWN = "the bridge cannot translate this. Leave it out."


class Fields(Frozen):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, hide_input_in_errors=True)


def read(kind: type[M], value: object, place: str = "") -> M:
    """A null is a field that was left out, as clients write it."""
    if not isinstance(value, dict):
        raise UntranslatableError(place or "body", "it should be a JSON object.")
    try:
        return kind.model_validate({name: inner for name, inner in value.items() if inner is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(filter(None, (place, *map(str, fault["loc"][:1]))))
        if fault["type"] == "extra_forbidden":
            raise UntranslatableError(name, UNKNOWN) from None
        given = f" The bridge cannot translate {fault['input']!r:.60}." * (fault["type"] == "literal_error")
        raise UntranslatableError(name, f"{fault['msg']}.{given}") from None


def type_of(value: Any, place: str, known: tuple[str, ...], default: str | None = None) -> str:
    if not isinstance(value, dict):
        raise UntranslatableError(place, "it should be a JSON object.")
    kind = value.get("type") or default
    if kind not in known:
        why = f"the bridge cannot translate the type {kind!r:.60}. It takes {', '.join(known)}."
        raise UntranslatableError(f"{place}.type", why)
    return str(kind)
