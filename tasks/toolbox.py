"""The tools that models may call. A bad call gets an error as its result, never an exception."""

import asyncio
import json
import math
import re
from collections.abc import Mapping, Sequence

from pydantic import JsonValue

from qedflow.core.chat import Request, ToolCall, ToolSpec
from qedflow.core.config.roles import WORKER_ROLES
from qedflow.core.config.settings import Settings
from qedflow.core.context.documents import Kind
from qedflow.core.context.search import search
from qedflow.core.errors import LiteratureUnavailableError
from qedflow.core.gate.sources import PaperText
from qedflow.core.ports import Literature
from qedflow.prompts.library import quoted
from qedflow.tasks.computing import PYTHON, algebra_tools, compute
from qedflow.tasks.desk import Desk
from qedflow.tasks.lean.tool import LEAN, compile_for_worker
from qedflow.tasks.workspace import Change, Workspace

_MOST_HITS = 30


def _spec(name: str, description: str, required: str, /, **properties: JsonValue) -> ToolSpec:
    parameters: dict[str, JsonValue] = {"type": "object", "properties": properties, "required": [required]}
    return ToolSpec(name=name, description=description, parameters=parameters)


SEARCH = _spec(
    "search_literature",
    "Search for papers by a few words of title, subject or author. Gives ids for read_paper.",
    "query",
    query={"type": "string"},
)
READ = _spec(
    "read_paper",
    "Read one part of a paper's text. With find, list where a phrase occurs in it instead.",
    "id",
    id={"type": "string", "description": "An id from search_literature, an arXiv number or a DOI."},
    part={"type": "integer", "description": "From 1."},
    find={"type": "string"},
)
LIST_CONTEXT = ToolSpec(
    name="list_context",
    description="List the notes, papers and earlier work that came with the problem.",
    parameters={"type": "object", "properties": {}},
)
SEARCH_CONTEXT = _spec(
    "search_context",
    "Search the whole text of what came with the problem, by a few words. Gives names for read_context.",
    "query",
    query={"type": "string"},
)
READ_CONTEXT = _spec(
    "read_context",
    "Read one part of a text that came with the problem. With find, list where a phrase occurs instead.",
    "name",
    name={"type": "string"},
    part={"type": "integer", "description": "From 1."},
    find={"type": "string"},
)
CONTEXT_TOOLS = (LIST_CONTEXT, SEARCH_CONTEXT, READ_CONTEXT)
"""For workers alone. Their prompts share no prefix with a checker's, so no cache is lost."""


class _BadCallError(Exception):
    pass


def offered(
    settings: Settings, endpoint: str, *, python: bool, literature: bool, algebra: Sequence[ToolSpec] = ()
) -> tuple[ToolSpec, ...]:
    """The same for every role: tools open the prompt, so another set would lose the whole cached prefix."""
    if not settings.endpoints[endpoint].tools:
        return ()
    has_sources = not settings.run.offline or settings.literature.papers is not None
    reading = settings.tools.literature and literature and has_sources
    computing = settings.tools.python and python
    return (*([PYTHON] if computing else []), *algebra, *([SEARCH, READ] if reading else []))


async def use(desk: Desk, call: ToolCall, request: Request, workspace: Workspace) -> tuple[str, Change]:
    """The result, and what becomes of the conversation's files."""
    change = Change(workspace.listing)
    try:
        names = [tool.name for tool in request.tools]
        if call.name not in names:
            raise _BadCallError(
                f"there is no tool {call.name[:80]!r}. You have: {', '.join(names) or 'none'}."
            )
        if any(call.name == tool.name for tool in (PYTHON, *algebra_tools(desk))):
            arguments = _arguments(call)
            long = str(arguments.get("long")).lower() == "true"
            result, change = await compute(desk, call.name, _text(arguments, "code"), long, workspace)
        else:
            result = await _dispatch(desk, call, request)
    except (_BadCallError, LiteratureUnavailableError) as error:
        result = f"Error: {error}"
    return quoted(result.encode(errors="replace").decode()), change


def paper_read(call: ToolCall, result: str) -> str | None:
    if call.name != READ.name or not result.startswith("Part "):
        return None
    return _text(json.loads(call.arguments, strict=False), "id")


def _arguments(call: ToolCall) -> dict[str, object]:
    try:
        arguments = json.loads(call.arguments, strict=False)
    except (ValueError, RecursionError) as error:
        raise _BadCallError(f"the arguments are not JSON ({error}).") from error
    if not isinstance(arguments, dict):
        raise _BadCallError("the arguments must be a JSON object.")
    return arguments


async def _dispatch(desk: Desk, call: ToolCall, request: Request) -> str:
    if call.name == LIST_CONTEXT.name:
        return _list_context(desk)
    arguments = _arguments(call)
    size = desk.settings.tools.output_characters
    if call.name == LEAN.name:
        return await compile_for_worker(desk, _text(arguments, "code"))
    if call.name == SEARCH_CONTEXT.name:
        return (await _search_context(desk, _text(arguments, "query"), size))[:size]
    if call.name == READ_CONTEXT.name:
        return _read(
            PaperText(text=_context_text(desk, _text(arguments, "name")), whole=True), arguments, size
        )
    assert desk.literature is not None
    notes = request.role in WORKER_ROLES
    if call.name == SEARCH.name:
        return (await _search(desk.literature, _text(arguments, "query"), notes))[:size]
    paper = await desk.literature.read(_text(arguments, "id"))
    if paper.note and not notes:
        raise _BadCallError("that is no published paper, so it cannot be read as a source.")
    return _read(paper, arguments, size)


def _list_context(desk: Desk) -> str:
    documents = desk.recorder.state.context.documents
    return "\n".join(f"{it.name} ({it.kind}): {it.about}" for it in documents) or "There is none."


def _context_text(desk: Desk, name: str) -> str:
    documents = desk.recorder.state.context.documents
    exact = [it for it in documents if it.name == name.strip()]
    found = exact or [it for it in documents if it.name.endswith(f"/{name.strip()}")]
    if len(found) != 1:
        raise _BadCallError(f"{name[:80]!r} names no one text. list_context gives the names.")
    if found[0].kind is Kind.FIGURE:
        raise _BadCallError("that is a figure. If you can be shown images, it came with the problem.")
    return desk.journal.text(found[0].text)


async def _search_context(desk: Desk, query: str, size: int) -> str:
    places, parts = [], []
    for document in (it for it in desk.recorder.state.context.documents if it.kind is not Kind.FIGURE):
        text = desk.journal.text(document.text)
        for start in range(0, len(text), size):
            places.append(f"{document.name}, part {start // size + 1}")
            parts.append(text[start : start + size] + f"\n{document.name} {document.kind}" * (not start))
    hits = [f"{places[index]}: {passage}" for index, passage in await asyncio.to_thread(search, query, parts)]
    return "\n\n".join(hits[:_MOST_HITS]) or f"Nothing was found. There is:\n{_list_context(desk)}"


def _text(arguments: Mapping[str, object], name: str) -> str:
    value = arguments.get(name)
    if not isinstance(value, str) or not value.strip():
        raise _BadCallError(f"{name} must be given, as a string.")
    return value.encode(errors="replace").decode()


def _warning(withdrawn: str, end: str) -> str:
    return f"Do not rely on this paper: {withdrawn}{end}" if withdrawn else ""


async def _search(literature: Literature, query: str, notes: bool) -> str:
    entries = [
        f"{paper.id}: {', '.join(paper.authors[:8])}. {paper.title} ({paper.year or 'no year'}). "
        f"{_warning(paper.withdrawn, ' ')}{paper.abstract[:600]}"
        for paper in await literature.search(query)
        if notes or not paper.note
    ]
    return "\n\n".join(entries) or "Nothing was found."


def _read(paper: PaperText, arguments: Mapping[str, object], size: int) -> str:
    text, parts = paper.text, max(1, math.ceil(len(paper.text) / size))
    warning = _warning(paper.withdrawn, "\n\n")
    if arguments.get("find"):
        phrase = r"\s+".join(map(re.escape, _text(arguments, "find").split()))
        starts = [match.start() for match in re.finditer(phrase, text, re.IGNORECASE)][:_MOST_HITS]
        hits = [f"Part {at // size + 1}: ...{text[max(0, at - 100) : at + 250]}..." for at in starts]
        scope = "paper" if paper.whole else "abstract, which is all that could be had"
        found = "\n\n".join(hits)[:size] or f"That phrase is not in the {scope}."
        return f"{found}\n\n{warning}".rstrip()
    part = str(arguments.get("part") or 1)
    if not re.fullmatch("[0-9]{1,6}", part) or not 1 <= int(part) <= parts:
        raise _BadCallError(f"part must be from 1 to {parts}.")
    heading = f"Part {part} of {parts}." if paper.whole else "Only the abstract could be had."
    return f"{heading}\n\n{warning}{text[(int(part) - 1) * size : int(part) * size]}"
