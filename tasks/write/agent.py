"""An outside agent's turn as the worker."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Any

from pydantic import SecretStr

from qedflow.core.agent import MANUSCRIPT, STATUS, Assignment, Delivery
from qedflow.core.chat import Message
from qedflow.core.durations import format_duration
from qedflow.core.errors import (
    CallFailedError,
    ConfigError,
    ContextOverflowError,
    NoUsableReplyError,
    OutOfTimeError,
    QedflowError,
)
from qedflow.core.frozen import sha256
from qedflow.core.journal.database import message_text
from qedflow.core.journal.records import step_of
from qedflow.core.search.drafts import Written
from qedflow.serving.bridge.relay import Relay
from qedflow.serving.loopback import base_url, listen
from qedflow.tasks.context import agent_context
from qedflow.tasks.conversation import with_guidance
from qedflow.tasks.desk import Desk, make_request, step
from qedflow.tasks.replies import means_complete
from qedflow.tasks.write.solve import Brief

_SHARE_OF_TIME_LEFT = 0.75
"""The rest is for checking what it leaves."""
_USUAL_CONTEXT = 128_000
_TOLERATED = (NoUsableReplyError, OutOfTimeError)
"""With no time for another of its calls, there may still be time to check what it saved."""


def relay_for(desk: Desk, key: str, on_end: Callable[[QedflowError | None], None]) -> Relay:
    """The worker's endpoint and sampling, for calls that someone else words."""
    endpoint = desk.settings.endpoint_for("solve")
    defaults = make_request(desk.settings, desk.problem.id, key, "solve", endpoint, ())
    return Relay(desk.client, endpoint, defaults, on_end)


@step("agent")
async def solve_by_agent(desk: Desk, key: str, brief: Brief) -> Written:
    if not brief.mechanical:
        desk.require_time_for_attempt()
    given = desk.journal.text(brief.draft.sha256) if brief.draft else None
    earlier = len(desk.recorder.state.attempts)
    seconds = min(desk.settings.agent.round_time, desk.time_budget.left * _SHARE_OF_TIME_LEFT)
    ends_at = desk.clock.now() + seconds
    delivery, refusals = await _run(desk, key, brief, given, seconds)
    if delivery.exit_code and refusals and isinstance(refusals[-1], ContextOverflowError):
        # Codex would send the same history again in every later round.
        delivery, refusals = await _run(desk, key, brief, given, ends_at - desk.clock.now(), forget=True)
    calls = [it for it in desk.recorder.state.attempts[earlier:] if step_of(it.task) == key]
    unchanged = given is not None and delivery.manuscript.strip() == given.strip()
    if delivery.fault or unchanged:
        if late := next((it for it in refusals if isinstance(it, OutOfTimeError)), None):
            raise late
        if delivery.exit_code and not (refusals or any(call.first_token_at for call in calls)):
            raise CallFailedError(
                f"{key}: the agent exited with code {delivery.exit_code} before the model had answered it. "
                f"Correct [agent], then retry. Its output ends: {delivery.output}"
            )
        stopped = delivery.limit or f"was stopped after {format_duration(seconds)}"
        ending = stopped if delivery.exit_code is None else f"exited with code {delivery.exit_code}"
        ending += f" after a failed call ({refusals[-1]})" if refusals else ""
        return Written(fault=f"the agent {ending}, and {delivery.fault or 'it left the draft unchanged'}")
    reply = message_text(Message(role="assistant", content=delivery.manuscript))
    await desk.recorder.commit([], [reply])
    endpoint = desk.settings.endpoint_for("solve")
    return Written(
        reply=sha256(reply),
        complete=means_complete(delivery.status) and not brief.stays_open,
        author=desk.settings.endpoints[endpoint].model,
        family=desk.family(endpoint),
    )


async def _run(
    desk: Desk, key: str, brief: Brief, given: str | None, seconds: float, *, forget: bool = False
) -> tuple[Delivery, list[QedflowError]]:
    """With the errors that were passed on to it. Any other, such as a spent budget, ends it and is raised."""
    from qedflow.serving.bridge.server import serving  # Other strategies should not pay to load a server.

    opening = desk.recorder.state.opening
    if desk.agent is None or opening is None:
        raise ConfigError("The strategy agent starts real processes, so it cannot run in virtual time.")
    fatal: asyncio.Future[QedflowError] = asyncio.get_running_loop().create_future()

    tolerated: list[QedflowError] = []

    def on_end(error: QedflowError | None) -> None:
        if isinstance(error, _TOLERATED):
            tolerated.append(error)
        elif error is not None and not fatal.done():
            fatal.set_result(error)

    relay, token = relay_for(desk, key, on_end), secrets.token_urlsafe(24)
    values = {"revising": given is not None, "mechanical": brief.mechanical, "replan": brief.replan}
    given_beside, context = agent_context(desk)
    suffix = desk.problem.language.suffix
    manuscript = MANUSCRIPT.replace(".tex", suffix)
    with listen(0) as listener:
        assignment = Assignment(
            # A problem that is started anew gets a clean one.
            workspace=f"{desk.problem.stem}-{sha256(opening.model_dump_json())[:8]}",
            round=key,
            task=given_beside + with_guidance(desk, desk.prompt("agent", findings=brief.findings, **values)),
            files={
                f"problem{suffix}": desk.problem.latex,
                "findings.txt": "".join(f"{finding}\n\n" for finding in brief.findings) or None,
                manuscript: given,
                STATUS: None,
            },
            manuscript=manuscript,
            context=context,
            url=base_url(listener),
            token=SecretStr(token),
            context_tokens=await relay.longest_prompt() or _USUAL_CONTEXT,
            seconds=seconds,
            forget=forget,
        )
        async with serving(relay, listener, token, desk.clock):
            working = asyncio.create_task(desk.agent.run(assignment))
            try:
                either: list[asyncio.Future[Any]] = [working, fatal]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            finally:
                working.cancel()
                await asyncio.wait([working])
    if fatal.done():
        raise fatal.result()
    return working.result(), tolerated
