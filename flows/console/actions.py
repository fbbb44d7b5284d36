"""Steering a run from its pages, through the verbs of ``qedflow steer``."""

from typing import TypeVar

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from qedflow.core.durations import parse_duration
from qedflow.core.errors import InputError
from qedflow.core.frozen import Frozen
from qedflow.core.output.folder import OutputFolder
from qedflow.core.steering.amounts import read_ceilings
from qedflow.flows.console.pages import folder_of
from qedflow.flows.steering import verbs
from qedflow.flows.steering.places import Place, reach
from qedflow.flows.steering.receipts import receipt

_MOST_BYTES = 30_000_000
Form = TypeVar("Form", bound=Frozen)


class Fields(Frozen):
    stem: str | None = None
    """The problem. None is the whole run."""
    text: str = ""
    question: str | None = None
    proof: str = ""
    """The hash of the proof that the page showed."""
    statement: str = ""
    """The hash of the Lean statement that the page showed."""


async def read_form(request: Request, kind: type[Form]) -> Form:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MOST_BYTES:
            raise HTTPException(413, "That is over 20 MB. Give a file so large to qedflow run.")
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        raise InputError(f"The form cannot be read: {error.errors()[0]['msg']}. Reload the page.") from None


def seconds_in(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError:
        raise InputError(f"{text!r} is not a duration like 90m or 2h.") from None


async def steer(request: Request) -> Response:
    fields = await read_form(request, Fields)
    message = await run_in_threadpool(give, folder_of(request), request.path_params["verb"], fields)
    return JSONResponse({"message": message})


def give(folder: OutputFolder, verb: str, fields: Fields) -> str:
    """Returns what became of the instruction."""
    with reach(folder.root) as place:
        seen = receipt(place, _store(place, verb, fields))
    says = ["This was given before, and is not stored again."] * seen.repeated
    state = "has taken effect" if seen.took_effect_at else f"is stored, and waits for {seen.waits_for}"
    says += [f"Instruction {seen.number} ({seen.verb}) {state}.", *seen.notes]
    return " ".join(
        says + ["The run is stopped, so no work is done until you resume it."] * bool(seen.resume)
    )


def _store(place: Place, verb: str, fields: Fields) -> verbs.Given:
    problem = place.look().problems.get(fields.stem or "")
    if problem is None and fields.stem is not None:
        raise InputError(f"This run has no problem {fields.stem!r}.")
    # A browser sends a text box's line ends as it likes.
    problem_id, text = problem.id if problem else None, fields.text.replace("\r\n", "\n")
    match verb:
        case "hint":
            return verbs.hint(place, problem_id, text)
        case "reject":
            standing = problem and (problem.state.accepted or problem.state.partial)
            if standing and fields.proof not in ("", standing.sha256):
                raise InputError("Another proof has taken the place of the one you read. Read that first.")
            return verbs.reject(place, problem_id, text)
        case "answer":
            return verbs.answer(place, problem_id, text, fields.question)
        case "formalise":
            return verbs.formalise(place, problem_id, text)
        case "approve":
            return verbs.approve(place, problem_id, fields.statement)
        case "pause":
            return verbs.pause(place, problem_id)
        case "continue":
            return verbs.continue_(place, problem_id)
        case "budget":
            return verbs.set_problem(place, problem_id, read_ceilings([text], "The budget"))
        case "extend":
            return verbs.extend_deadline(place, seconds_in(text))
    raise HTTPException(404, f"There is no instruction {verb!r}.")


ROUTES = [Route("/r/{run}/steer/{verb}", steer, methods=["POST"])]
