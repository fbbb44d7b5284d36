"""Steps as Prefect tasks. Prefect shows them; the journal alone says whether they are finished."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from prefect import get_run_logger, runtime, task
from prefect.artifacts import acreate_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.exceptions import MissingContextError
from prefect.states import Cancelled

from qedflow.core.journal.outages import OUTAGE_LOG
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import Attempt, StepResult
from qedflow.core.output.folder import OutputFolder
from qedflow.core.ports import S
from qedflow.flows.console.links import calls_link
from qedflow.flows.prefect.group_tasks import GroupHandle, GroupTasks
from qedflow.flows.prefect.host import served_root
from qedflow.reports.text.cards import step_card, token_line

log = logging.getLogger(__name__)

_ARTIFACT_SECONDS = 20
_LINK_SECONDS = 3
"""A step that ends sooner gets its link to the console at its end, and only if it made a call."""
_MOST_WAITING_ARTIFACTS = 200
MOST_REPLAYS_SHOWN = 150
"""A longer journal replays out of sight, since slots stand idle meanwhile."""


@dataclass
class TaskHandle:
    """What a task returns. Prefect draws an edge when one is passed on, and keeps it for the whole run."""

    key: str


_body: ContextVar[Callable[[], Awaitable[None]]] = ContextVar("body")


@task(cache_policy=NO_CACHE, persist_result=False)
async def _step(key: str, after: list[TaskHandle], inside: GroupHandle | None) -> TaskHandle | State[Any]:
    try:
        await _body.get()()
    except asyncio.CancelledError:  # Prefect would call it a crash. The executor raises it again.
        return Cancelled(message="Stopped before it finished.")
    return TaskHandle(key)


class _ToPrefect(logging.Handler):
    """Into the log of the task, or else the flow, in whose context a message is given."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(MissingContextError):
            get_run_logger().log(record.levelno, "%s", record.getMessage())


_TO_PREFECT = _ToPrefect()


class PrefectExecutor:
    def __init__(self, recorder: Recorder, *, shown_before: bool = False) -> None:
        """``shown_before`` says that the flow run lists the finished steps already."""
        logging.getLogger(OUTAGE_LOG).addHandler(_TO_PREFECT)
        self._recorder = recorder
        self._shows_replays = not shown_before and len(recorder.state.steps) <= MOST_REPLAYS_SHOWN
        self._groups = GroupTasks(UUID(runtime.flow_run.id), recorder.state.steps, shown_before=shown_before)
        self._references: dict[str, TaskHandle] = {}
        self._artifacts: set[asyncio.Task[None]] = set()
        self._one_artifact_at_a_time = asyncio.Lock()

    async def run(
        self, name: str, key: str, after: Sequence[str], body: Callable[[], Awaitable[S]], *, replayed: bool
    ) -> S:
        if replayed and (key in self._references or not self._shows_replays):
            return await body()
        with self._groups.holding(key) as group:
            return await self._run_as_task(name, key, after, body, group, replayed)

    async def _run_as_task(
        self,
        name: str,
        key: str,
        after: Sequence[str],
        body: Callable[[], Awaitable[S]],
        group: GroupHandle | None,
        replayed: bool,
    ) -> S:
        results: list[S] = []
        errors: list[BaseException] = []

        async def shown_body() -> None:
            links: list[str | None] = []
            timer = asyncio.get_running_loop().call_later(_LINK_SECONDS, lambda: links.append(_log_link(key)))
            try:
                results.append(await body())
            except (Exception, asyncio.CancelledError) as error:
                errors.append(error)
                raise
            finally:
                timer.cancel()
                self._show(key, results[0] if results else None, replayed, links[0] if links else None)

        _body.set(shown_body)
        given = [self._references[earlier] for earlier in after if earlier in self._references]
        try:
            handle = await _step.with_options(name=name, task_run_name=_literal(key))(key, given, group)
            if isinstance(handle, TaskHandle):
                self._references[key] = handle
        except Exception:
            if not errors:
                log.exception("Prefect could not show %s; going on without it.", key)
        if errors:
            raise errors[0] from errors[0].__cause__
        return results[0] if results else await body()

    async def flush(self, patience: float) -> None:
        """``patience`` is for each artifact that is still to be sent."""
        self._groups.flush()
        sent = True
        while self._artifacts and sent:
            done, _ = await asyncio.wait(
                self._artifacts, timeout=patience, return_when=asyncio.FIRST_COMPLETED
            )
            sent = bool(done)
        for waiting in self._artifacts:
            waiting.cancel()

    def _show(self, key: str, result: StepResult | None, replayed: bool, link: str | None) -> None:
        """``link`` is the one to the console, if the log has it already."""
        journal = self._recorder.journal
        attempts = [*journal.starting_with(Attempt, f"{key}@"), *journal.starting_with(Attempt, f"{key}#")]
        tokens = token_line(attempts, replayed=replayed)
        logger = get_run_logger()
        if tokens:
            logger.info("%s · %s", key, tokens)
        if result is not None:
            logger.info("%s · %s", key, result.headline())
        card = step_card(journal, result, attempts, human_input=self._recorder.state.human_input)
        if attempts and (link := link or _log_link(key)):
            card = f"[Its calls in the console]({link})\n\n{card}"
        if card and len(self._artifacts) < _MOST_WAITING_ARTIFACTS:
            # The UI's cards show only the description, so the counts go there too.
            description = f"{key} · {tokens}" if tokens else key
            sending = asyncio.create_task(self._send(card, description))
            self._artifacts.add(sending)
            sending.add_done_callback(self._artifacts.discard)

    async def _send(self, markdown: str, description: str) -> None:
        """In the background and bounded: with the server down, the client would retry for an hour."""
        with suppress(Exception):
            async with self._one_artifact_at_a_time, asyncio.timeout(_ARTIFACT_SECONDS):
                await acreate_markdown_artifact(markdown, description=description)


def _log_link(key: str) -> str | None:
    """A work pool's problem has no folder here. A link is never worth a step."""
    with suppress(KeyError, OSError):
        given = runtime.flow_run.parameters
        if link := calls_link(OutputFolder(served_root() / given["run"]), given["problem"], key):
            get_run_logger().info("%s · Its calls in the console: %s", key, link)
        return link
    return None


def _literal(name: str) -> str:
    """Prefect formats a run's name as a template."""
    return name.replace("{", "{{").replace("}", "}}")
