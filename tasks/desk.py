"""What every step works with, and the decorator that makes a function a journaled step."""

import asyncio
import functools
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast, get_type_hints

from qedflow.core.chat import Message, Request, ToolSpec
from qedflow.core.clock import Clock
from qedflow.core.config.settings import Role, Settings
from qedflow.core.errors import OutOfTimeError, ShareUsedError
from qedflow.core.gate.screening import Screening
from qedflow.core.journal.database import Journal
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.recorder import Recorder
from qedflow.core.journal.records import StepResult
from qedflow.core.lean.commands import has_library, imports_of
from qedflow.core.lean.statements import STATEMENT_KEY, StatementCheck
from qedflow.core.ports import Agent, Algebra, Compiler, Executor, Inbox, Lean, Literature, S, Sandbox, Store
from qedflow.core.problems.problem import Problem
from qedflow.core.scheduling.time_budget import TimeBudget
from qedflow.prompts.library import TEMPLATES, Prompts
from qedflow.serving.client.model_client import ModelClient
from qedflow.tasks.export import Exporter

DEFAULT_MAX_TOKENS = 131_072
"""Always cap: a looping model never stops. Single K3 replies have run to 92,000 tokens."""

P = ParamSpec("P")
T = TypeVar("T")


Screener = Callable[[], Awaitable[Sequence[Screening]]]


async def unscreened() -> Sequence[Screening]:
    return ()


class PlainExecutor:
    async def run(
        self, name: str, key: str, after: Sequence[str], body: Callable[[], Awaitable[S]], *, replayed: bool
    ) -> S:
        return await body()


@dataclass(frozen=True)
class Desk:
    """All that a strategy and its steps work with, for one problem. ``dataclasses.replace`` varies it."""

    problem: Problem
    settings: Settings
    clock: Clock
    recorder: Recorder
    client: ModelClient
    compiler: Compiler
    prompts: Prompts
    exporter: Exporter
    executor: Executor = field(default_factory=PlainExecutor)
    sandbox: Sandbox | None = None
    lean: Lean | None = None
    algebra: Algebra | None = None
    literature: Literature | None = None
    screenings: Screener = unscreened
    agent: Agent | None = None
    inbox: Inbox | None = None
    screening_state: Callable[[], ProblemState] = ProblemState
    """The screening has a journal of its own, and may be the first to meet an outage."""
    share_ends_at: float = math.inf
    """When to make way for a queued problem."""
    problems: int = 1
    """How many share the run's budget."""
    key_locks: defaultdict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    """Two branches may want the same step at once."""

    @classmethod
    def create(
        cls, client: ModelClient, store: Store, compiler: Compiler, *, simulated: bool, **optional: Any
    ) -> Self:
        """For the problem whose journal ``client`` writes. ``optional`` sets the fields with defaults."""
        settings, recorder = client.settings, client.recorder
        assert recorder.state.opening is not None
        problem, prompts = recorder.state.opening.problem, Prompts(settings.run.prompts)
        exporter = Exporter(problem, recorder.state, store, compiler, settings.run, simulated)
        return cls(problem, settings, client.clock, recorder, client, compiler, prompts, exporter, **optional)

    @property
    def journal(self) -> Journal:
        return self.recorder.journal

    @property
    def time_budget(self) -> TimeBudget:
        return self.client.time_budget

    @property
    def circumstances(self) -> str:
        """When this changes, with the settings or a person's help, a closed gate may open again."""
        return "+".join((self.settings.digest, *(told.name for told in self.recorder.state.guidance[-1:])))

    def require_time_for_attempt(self) -> None:
        if self.clock.now() >= self.share_ends_at:
            raise ShareUsedError
        if not self.time_budget.allows_attempt(self.settings.gate):
            raise OutOfTimeError("A new attempt could not be written and checked before the deadline.")

    def prompt(self, template: str, **values: object) -> str:
        """For a Lean problem, ``lean_NAME`` takes the place of ``NAME`` where there is one."""
        shared: dict[str, object] = {
            "problem": self.problem.latex,
            "max_pages": self.settings.latex.max_pages,
        }
        if self.problem.in_lean:
            template = f"lean_{template}" if (TEMPLATES / f"lean_{template}.j2").exists() else template
            checked, imports = (
                self.journal.find(StatementCheck, STATEMENT_KEY),
                imports_of(self.problem.latex),
            )
            shared |= {
                "lean_version": checked.version if checked else "",
                "imports": imports,
                "has_library": has_library(imports),
            }
        return self.prompts.render(template, **shared, **values)

    async def screened(self) -> Sequence[Screening]:
        """A Lean problem has no referees, so it neither starts their screening nor waits for it."""
        return () if self.problem.in_lean else await self.screenings()

    def family(self, endpoint: str) -> str:
        """Empty for an endpoint that a journal names and the settings no longer have."""
        known = self.settings.endpoints.get(endpoint)
        return known.model_family if known else ""


def make_request(
    settings: Settings,
    problem: str,
    key: str,
    role: Role,
    endpoint: str,
    messages: Iterable[Message],
    tools: tuple[ToolSpec, ...] = (),
) -> Request:
    sampling = settings.sampling_for(role, endpoint)
    return Request(
        problem=problem,
        task=key,
        role=role,
        messages=tuple(messages),
        tools=tools,
        **sampling.model_dump() | {"max_tokens": sampling.max_tokens or DEFAULT_MAX_TOKENS},
    )


def _results_among(values: Iterable[object]) -> Iterator[StepResult]:
    for value in values:
        if isinstance(value, StepResult):
            yield value
        elif isinstance(value, list | tuple):
            yield from _results_among(value)


Errors = type[Exception] | tuple[type[Exception], ...]
Body = Callable[Concatenate[Desk, str, P], Awaitable[S]]
Step = Callable[Concatenate[Desk, str, P], Coroutine[Any, Any, S]]


def step(
    name: str, *, void_on: Errors = (), in_lean: Callable[..., Awaitable[StepResult]] | None = None
) -> Callable[[Body[P, S]], Step[P, S]]:
    """Run the function once per key, ever: later calls get the journal's result.

    The key must come from lineage (which round, which check), so that a resumed strategy asks for the
    same one. Step results among the arguments become the step's edges in the graph.
    An error in ``void_on`` is journaled too, as a result that has only its ``fault``.
    For a Lean problem, ``in_lean`` runs in the function's place, with the same arguments and type of result.
    """

    def decorate(function: Body[P, S]) -> Step[P, S]:
        result_type: type[S] = get_type_hints(function)["return"]

        async def run(desk: Desk, key: str, /, *args: P.args, **kwargs: P.kwargs) -> S:
            given = _results_among((*args, *kwargs.values()))
            after = tuple(dict.fromkeys(result.key for result in given if result.key))

            async def body() -> S:
                if (finished := desk.journal.find(result_type, key)) is not None:
                    return finished
                started_at = desk.clock.now()
                try:
                    work = cast("Body[P, S]", in_lean) if in_lean and desk.problem.in_lean else function
                    result = await work(desk, key, *args, **kwargs)
                except void_on as error:
                    result = result_type.model_validate({"fault": str(error)})
                stamp = {"key": key, "step": name, "after": after, "started_at": started_at}
                result = result.model_copy(update=stamp | {"at": desk.clock.now()})
                await desk.recorder.commit([result])
                await desk.exporter.publish_if_possible()
                return result

            async with desk.key_locks[key]:
                replayed = desk.journal.find(result_type, key) is not None
                return await desk.executor.run(name, key, after, body, replayed=replayed)

        functools.update_wrapper(run, function)
        return run

    return decorate


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """Steps side by side. Calls in flight are paid for, so they finish before any failure is raised."""
    values = []
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        values.append(outcome)
    return values
