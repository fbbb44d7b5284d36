"""A run, as its journals tell it. It only reads, so any process may hold one."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from qedflow.core.config.reloading import current_budget
from qedflow.core.config.sections import Ceilings
from qedflow.core.config.settings import Settings
from qedflow.core.errors import DiskFullError, InputError, JournalError
from qedflow.core.gate.screening import SCREENING
from qedflow.core.journal.database import Journal
from qedflow.core.journal.outages import Outage
from qedflow.core.journal.problem_state import ProblemState, latest_outages
from qedflow.core.journal.records import Attempt, Opening, Phase, Status
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.manifest import ListedProblem
from qedflow.core.problems.problem import Language
from qedflow.core.scheduling.budget import Limit, Spend, total_spend
from qedflow.core.steering.inbox import FolderInbox
from qedflow.core.steering.instructions import Instruction
from qedflow.core.steering.questions import Question
from qedflow.reports.data.tallies import Tally, tally_by_endpoint

_NEWEST_DRAFTS = 8


@dataclass
class ProblemView:
    id: str
    stem: str
    journal: Path
    state: ProblemState = field(default_factory=ProblemState)
    live: bool = False
    """A process holds the problem."""
    damage: str | None = None
    language: Language = Language.LATEX
    _read_as_of: tuple[int, int] | None = None
    _file: int | None = None

    @property
    def phase(self) -> Phase:
        if self.damage is not None:
            return Phase.FAILED
        killed = self.state.phase is Phase.RUNNING and not self.live
        return Phase.PENDING if killed else self.state.phase

    @property
    def attempts(self) -> list[Attempt]:
        """Every attempt that has ended, with those that a kill cut short."""
        return self.state.attempts + self._lost

    @property
    def spend(self) -> Spend:
        return total_spend([self.state.spend, *(attempt.charge for attempt in self._lost)])

    @property
    def summary_file(self) -> Path:
        return self.journal.with_suffix(".summary")

    @property
    def tallies(self) -> dict[str, Tally]:
        return tally_by_endpoint(self.attempts)

    @property
    def opening(self) -> Opening | None:
        return self.state.opening

    @property
    def status(self) -> Status | None:
        return self.state.status

    @property
    def ceilings(self) -> Ceilings | None:
        return self.state.budget

    @property
    def limits_at_start(self) -> tuple[Limit, ...] | None:
        return next((it.limits for it in reversed(self.state.statuses) if not it.stop), None)

    @property
    def last_step_at(self) -> float:
        return self.state.steps[-1].at if self.state.steps else 0.0

    @property
    def newest_drafts(self) -> tuple[str, ...]:
        return tuple(self.state.drafts)[-_NEWEST_DRAFTS:]

    @property
    def unanswered(self) -> tuple[Question, ...]:
        return tuple(question for question in self.state.questions if question.answer is None)

    @property
    def taken(self) -> dict[int, float]:
        """When it first journaled each instruction, by number."""
        return {told.number: told.at for told in reversed(self.state.instructions)}

    @property
    def _lost(self) -> list[Attempt]:
        return [] if self.live else self.state.lost_if_killed()

    @property
    def reviews(self) -> int:
        """The verdicts on its drafts and lemmas."""
        checks = (check for checks in self.state.checks.values() for check in checks if check.verdict)
        return sum(check.role in ("review", "referee", "lemma_review") for check in checks)

    @property
    def awaited(self) -> list[str]:
        """The endpoints that have been down since it last started, if it still waits or has failed."""
        started = max((status.at for status in self.state.statuses if status.stop is None), default=0.0)
        down = [it.endpoint for it in self.state.outages.values() if not it.over and it.at >= started]
        return down if self.live or self.phase is Phase.FAILED else []

    @property
    def activity(self) -> str:
        """What it is doing or last did, in a few words."""
        if self.live and self.state.outages and (awaited := self.awaited):
            return f"waiting for the endpoint {awaited[0]!r}"
        if self.live and self.state.in_flight:
            first, *others = self.state.in_flight.values()
            retry = f" (attempt {first.number})" if first.number > 1 else ""
            return f"{first.task}{retry}" + (f" and {len(others)} more" if others else "")
        last = self.state.steps[-1] if self.state.steps else None
        return f"{last.key}: {last.headline()}" if last else ""

    def refresh(self) -> bool:
        """Read new rows, and say whether there were any."""
        try:
            stat = self.journal.stat()
            if self._file not in (None, stat.st_ino):  # The journal of a new statement has taken its place.
                self.state, self.damage, self._read_as_of = ProblemState(), None, None
            as_of, self._file = (stat.st_mtime_ns, stat.st_size), stat.st_ino
            # While a write-ahead log exists, commits do not touch the main file.
            if as_of == self._read_as_of and not Path(f"{self.journal}-wal").exists():
                return False
            with closing(Journal.open(self.journal)) as journal:
                changed = self.state.catch_up(journal)
            self._read_as_of = as_of
        except DiskFullError:
            return False
        except (JournalError, FileNotFoundError) as error:
            cause = (
                str(error) if isinstance(error, JournalError) else f"The journal {self.journal} is missing."
            )
            changed, self.damage = self.damage != cause, cause
        return changed


class RunView:
    def __init__(self, folder: OutputFolder, *, read_journals: bool = True) -> None:
        """Without ``read_journals``, only those set aside are read. The caller refreshes any other."""
        self.folder, self._read_journals = folder, read_journals
        self._manifest_as_of = self._manifest_stamp()
        self.manifest = folder.read_manifest()
        self.settings = Settings.model_validate(self.manifest.settings)
        self.problems = {p.stem: self._view_of(p) for p in self.manifest.problems}
        self.set_aside = list(self._read_set_aside())
        """Journals that ``--restart`` or a new statement replaced. What they spent still counts."""
        self.screening = ProblemView(SCREENING, "screening", folder.screening)
        self.next_budget = self.settings.budget
        """What a problem that started now would read."""
        self._config_as_of: tuple[int, int] | None = None
        self.instructions: list[Instruction] = []
        """All that were given, whether or not they have taken effect."""
        self.version = 0
        """Grows whenever something changes."""
        self.refresh()

    def refresh(self) -> None:
        self._follow_manifest()
        for problem in self.problems.values():
            # The lock first: once it is seen free, the journal is known to be complete.
            live = self.folder.problem_lock(problem.stem).holder() is not None
            self.version += (self._read_journals and problem.refresh()) or live != problem.live
            problem.live = live
        if self.folder.screening.exists():
            live = self.folder.screening_lock().holder() is not None
            self.version += (self._read_journals and self.screening.refresh()) or live != self.screening.live
            self.screening.live = live
        self._read_budget()
        with suppress(JournalError, OSError):  # The supervisor and the command report a damaged one.
            given = FolderInbox(self.folder).read(self.instructions[-1].number if self.instructions else 0)
            self.instructions += given
            self.version += bool(given)

    def _read_budget(self) -> None:
        as_of = None
        with suppress(OSError):
            stat = self.manifest.config.stat()
            as_of = stat.st_mtime_ns, stat.st_size
        if as_of != self._config_as_of:
            self._config_as_of, self.next_budget = as_of, current_budget(self.manifest)
            self.version += 1

    @property
    def simulated(self) -> bool:
        return self.manifest.simulated or any(p.state.simulated for p in self.problems.values())

    @property
    def spenders(self) -> tuple[ProblemView, ...]:
        """Every journal whose calls the run pays for."""
        return (self.screening, *self.set_aside, *self.problems.values())

    @property
    def outages(self) -> list[Outage]:
        problems = self.problems.values()
        latest = latest_outages([self.screening.state, *(problem.state for problem in problems)])
        return outages_to_show(
            self, latest, (name for p in problems if p.state.outages for name in p.awaited)
        )

    def attempts(self) -> list[tuple[ProblemView, Attempt]]:
        """All of the run's attempts, in the order they ended."""
        pairs = [(problem, attempt) for problem in self.spenders for attempt in problem.attempts]
        return sorted(pairs, key=lambda pair: pair[1].at)

    def _manifest_stamp(self) -> tuple[int, int, int] | None:
        with suppress(OSError):
            stat = self.folder.manifest.stat()
            return stat.st_ino, stat.st_mtime_ns, stat.st_size
        return None

    def _follow_manifest(self) -> None:
        """Take what instructions change. The rest may be newer here than on a full disk."""
        if (stamp := self._manifest_stamp()) == self._manifest_as_of:
            return
        with suppress(InputError, OSError):
            found, self._manifest_as_of = self.folder.read_manifest(), stamp
            steered = {name: getattr(found, name) for name in ("applied", "deadline", "problems", "only")}
            if found.applied != self.manifest.applied:
                self.set_aside = list(self._read_set_aside())
            if (manifest := self.manifest.model_copy(update=steered)) != self.manifest:
                self.manifest, self.version = manifest, self.version + 1
            for p in found.problems:
                self.problems.setdefault(p.stem, self._view_of(p))

    def _view_of(self, listed: ListedProblem) -> ProblemView:
        return ProblemView(listed.id, listed.stem, self.folder.journal(listed.stem), language=listed.language)

    def _read_set_aside(self) -> Iterator[ProblemView]:
        for path in sorted(self.folder.set_aside.glob("*/*.db")):
            old = ProblemView(path.stem, path.stem, path)
            old.refresh()
            if old.state.opening is not None:
                old.id = old.state.opening.problem.id
                yield old


def outages_to_show(view: RunView, latest: list[Outage], awaited: Iterable[str]) -> list[Outage]:
    """Each endpoint's latest, if it is over or a problem is held up by it."""
    names = set(awaited)
    if view.screening.state.outages:
        names |= view.screening.state.outages.keys() & set(view.settings.judges)
    return [outage for outage in latest if outage.over or outage.endpoint in names]
