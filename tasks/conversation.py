"""One answer from a model, with the tool calls that it makes on the way."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from qedflow.core.chat import Message, Request, ToolCall
from qedflow.core.config.roles import WORKER_ROLES, Role
from qedflow.core.errors import UnparseableError
from qedflow.core.frozen import sha256
from qedflow.core.gate.scripts import Rerun, carried_files, digest
from qedflow.core.journal.database import message_text
from qedflow.core.journal.records import Attempt, AttemptStart, ToolResult
from qedflow.core.scheduling.slots import Priority
from qedflow.core.search.drafts import Draft, Purpose
from qedflow.serving.client.call import Call
from qedflow.tasks.computing import algebra_tools, fix_algebra_tools
from qedflow.tasks.context import with_context
from qedflow.tasks.desk import Desk, make_request
from qedflow.tasks.lean.tool import LEAN
from qedflow.tasks.toolbox import CONTEXT_TOOLS, offered, paper_read, use
from qedflow.tasks.workspace import Change, Workspace

T = TypeVar("T")

_PRIORITIES = {"solve": Priority.WRITE} | dict.fromkeys(
    ("review", "plan", "lemma", "lemma_review"), Priority.REVIEW
)
"""Every other role has the gate's, and goes first."""
_WRITERS = {"solve": "worker", "polish": "worker", "partial": "worker", "plan": "prover", "lemma": "prover"}
"""Their system prompts. Every other role is a reader, which sees nothing of the worker."""
_MOST_CALLS_IN_A_TURN = 16
_LAST_TURN = "No more tool calls are possible. Give your answer now, in the form that was asked for."


def fresh_call(
    desk: Desk,
    key: str,
    role: Role,
    draft: Draft | None = None,
    *,
    template: str | None = None,
    endpoint: str | None = None,
    **values: object,
) -> Call:
    """In a new context. The role's template, or the one named, is given ``values`` and the draft's text."""
    if draft is not None:
        values.setdefault("manuscript", desk.journal.text(draft.sha256))
        values.setdefault("partial", draft.purpose is Purpose.PARTIAL)
    system, task = _WRITERS.get(role, "reader"), desk.prompt(template or role, **values)
    task = with_guidance(desk, task, values.get("along")) if role in _WRITERS else task
    prefix, closed, question = task.partition("</manuscript>")
    if closed and draft is not None and (ran := latest_rerun(desk, str(values["manuscript"]))):
        task = f"{prefix}{closed}\n\n{desk.prompt('rerun', runs=ran.runs)}{question}"
    messages = Message(role="system", content=desk.prompt(system)), Message(role="user", content=task)
    shares = sha256(prefix) if closed and role not in _WRITERS else None
    return replace(make_call(desk, key, role, messages, endpoint), shares=shares)


def latest_rerun(desk: Desk, tex: str) -> Rerun | None:
    """The gate's run of exactly these scripts, so a copy with a planted flaw looks like its original."""
    wanted = digest(files) if (files := carried_files(tex)) else None
    return (
        next((it for it in desk.journal.of_kind(Rerun)[::-1] if it.files == wanted), None) if files else None
    )


def with_guidance(desk: Desk, task: str, along: object = None) -> str:
    """A worker's task, and after it what a person has said. ``along`` is the hint that it is to follow."""
    state = desk.recorder.state
    if not (state.guidance or state.questions):
        return task
    said = desk.prompt("guidance", guidance=state.guidance, questions=state.questions, along=along)
    return f"{task}\n\n{said}"


def make_call(
    desk: Desk, key: str, role: Role, messages: Iterable[Message], endpoint: str | None = None
) -> Call:
    """With the role's endpoint, sampling and priority, and the tools."""
    endpoint = endpoint or desk.settings.endpoint_for(role)
    tools = offered(
        desk.settings,
        endpoint,
        python=desk.sandbox is not None,
        literature=desk.literature is not None,
        algebra=algebra_tools(desk),
    )
    if (
        role in WORKER_ROLES
        and desk.settings.endpoints[endpoint].tools
        and desk.recorder.state.context.documents
    ):
        tools += CONTEXT_TOOLS
    if desk.problem.in_lean and role in WORKER_ROLES and desk.settings.endpoints[endpoint].tools:
        tools += (LEAN,)
    request = make_request(desk.settings, desk.problem.id, key, role, endpoint, messages, tools)
    return Call(request, endpoint, _PRIORITIES.get(role, Priority.GATE))


async def converse(
    desk: Desk, call: Call, parse: Callable[[str], T], workspace: Workspace | None = None
) -> tuple[T, Attempt]:
    """The parsed answer, and the attempt that gave it.

    ``parse`` raises ``UnparseableError`` to ask again. Raises ``NoUsableReplyError`` when that fails.
    The tools work in ``workspace``, and change it. Only a worker is given one that has files.
    """
    await fix_algebra_tools(desk)
    workspace = workspace or Workspace()
    call = await with_context(desk, call)
    key, turn, last = call.request.task, 1, False
    while True:
        attempt = await desk.client.call(replace(call, validate=partial(_validate, parse, last)))
        assert attempt.reply is not None
        reply = desk.journal.message(attempt.reply)
        if not reply.tool_calls:
            return parse(reply.content), attempt
        request, messages = call.request, list(call.request.messages)
        if turn == 1 and (start := desk.journal.find(AttemptStart, attempt.key)):
            messages = [*map(desk.journal.message, start.prompt)]  # As sent, perhaps by an earlier process.
        results = [
            await _run_tool(desk, request, n, tool, workspace) for n, tool in enumerate(reply.tool_calls, 1)
        ]
        size = tokens_after(desk, call, attempt, reply) + sum(result.estimated_tokens for result in results)
        window = desk.client.context_limit(call.endpoint) or math.inf
        room = min(2 * desk.settings.context.history_tokens, window / 2)
        last, turn = turn >= desk.settings.tools.turns or size > room, turn + 1
        messages += [reply, *results, *([Message(role="user", content=_LAST_TURN)] if last else [])]
        task = f"{key}{'.' if '#' in key else '#'}turn{turn}"
        request = request.model_copy(update={"task": task, "messages": tuple(messages)})
        call = replace(call, request=request, cached_on=attempt.replica, prompt_tokens=size, shares=None)


def tokens_after(desk: Desk, call: Call, attempt: Attempt, reply: Message) -> int:
    """The length of the conversation with this reply added."""
    received = attempt.usage.output_tokens or reply.estimated_tokens
    if not desk.settings.endpoints[call.endpoint].send_reasoning:
        received = reply.model_copy(update={"reasoning": ""}).estimated_tokens
    return (attempt.usage.input_tokens or call.request.estimated_tokens) + received


def _validate(parse: Callable[[str], object], last: bool, reply: Message) -> None:
    if not reply.tool_calls:
        parse(reply.content)
    elif last:
        raise UnparseableError("it called a tool after its last turn")


async def _run_tool(
    desk: Desk, request: Request, number: int, call: ToolCall, workspace: Workspace
) -> Message:
    key = f"{request.task}/tool{number}"
    if (earlier := desk.journal.find(ToolResult, key)) is not None:
        workspace.listing = earlier.files
        return desk.journal.message(earlier.message)
    started_at = desk.clock.now()
    content = f"Error: only {_MOST_CALLS_IN_A_TURN} tool calls are run in one turn."
    change = Change(workspace.listing)
    if number <= _MOST_CALLS_IN_A_TURN:
        content, change = await use(desk, call, request, workspace)
    message = Message(role="tool", content=content, tool_call_id=call.id)
    text = message_text(message)
    record = ToolResult(
        key=key,
        at=desk.clock.now(),
        started_at=started_at,
        tool=call.name[:80],
        paper=paper_read(call, content),
        message=sha256(text),
        files=change.listing,
        stored=change.stored,
    )
    await desk.recorder.commit([record], [text, *change.texts])
    workspace.listing = change.listing
    return message
