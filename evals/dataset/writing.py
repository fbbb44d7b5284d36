"""Training data from runs' journals: deduplicated, split by problem, and written as chat-format JSONL."""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from qedflow.core.config.own_start import foreign_reaches
from qedflow.core.config.settings import Settings
from qedflow.core.errors import InputError, JournalError
from qedflow.core.frozen import Frozen, sha256
from qedflow.core.gate.checks import Verdict
from qedflow.core.journal.database import Journal
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import Opening
from qedflow.core.output.folder import OutputFolder, write_output
from qedflow.core.output.manifest import Manifest
from qedflow.evals.dataset.examples import Example, ExampleExtractor, ExampleKind
from qedflow.prompts.library import Prompts
from qedflow.serving.transport.chat_completions import encode_message

log = logging.getLogger(__name__)

SPLITS = ("train", "validation")
_BEST = Verdict.NO_ERRORS.score
_VERDICTS = {verdict.score: verdict.value for verdict in Verdict if verdict is not Verdict.COULD_NOT_TELL}


class Summary(Frozen):
    """The contents of ``dataset.json``."""

    format: int = 1
    labelled_by: str = "model"
    simulated: bool
    rows: dict[str, int]
    """By file."""
    problems: dict[str, list[str]]
    """By split."""
    duplicates: int
    human_input_rows: int = 0
    """Those from problems to which a person contributed."""
    skipped: tuple[str, ...]
    """Why each journal that could not be read was left out."""


class _JournalSource(NamedTuple):
    journal: Path
    problem: str
    statement: str
    settings: Settings
    simulated: bool


def find_runs(roots: Iterable[Path]) -> list[OutputFolder]:
    """Each folder is a run's, or has runs beneath it."""
    found: dict[Path, None] = {}
    for root in roots:
        if not (manifests := sorted(root.glob("**/state/run.json"))):
            raise InputError(f"{root} is not a run's output folder, and has none beneath it.")
        found |= dict.fromkeys(manifest.parents[1].resolve() for manifest in manifests)
    return [OutputFolder(root) for root in found]


def split_of(statement: str, validation: float) -> str:
    """It depends on the statement alone, so no later export can move a problem."""
    return SPLITS[int(sha256(" ".join(statement.split()))[:8], 16) < validation * 16**8]


def write_dataset(runs: Sequence[OutputFolder], out: Path, validation: float) -> Summary:
    skipped: list[str] = []
    sources = _sources(runs, validation, skipped)
    if len({source.simulated for group in sources.values() for source in group}) > 1:
        raise InputError("Some of these runs are simulated and some are real. Export each kind on its own.")
    simulated = any(source.simulated for group in sources.values() for source in group)
    rows = Counter({f"{kind}.{split}.jsonl": 0 for kind in ExampleKind for split in SPLITS})
    problems: dict[str, list[str]] = {split: [] for split in SPLITS}
    duplicates = helped = 0
    with ExitStack() as stack:
        files = {name: stack.enter_context(OutputFolder(out).files.replacing(out / name)) for name in rows}
        for statement, group in sources.items():
            split, problem = split_of(statement, validation), group[0].problem
            kept, repeats = _distinct(example for source in group for example in _examples(source, skipped))
            duplicates += repeats
            problems[split] += [problem] if kept else []
            for example in kept:
                name = f"{example.kind}.{split}.jsonl"
                files[name].write(json.dumps(_row(example, group[0])).encode() + b"\n")
                rows[name] += 1
                helped += example.human_input
    summary = Summary(
        simulated=simulated,
        rows=rows,
        problems=problems,
        duplicates=duplicates,
        human_input_rows=helped,
        skipped=skipped,
    )
    write_output(out / "dataset.json", summary.model_dump_json(indent=1).encode() + b"\n")
    return summary


def _sources(
    runs: Sequence[OutputFolder], validation: float, skipped: list[str]
) -> dict[str, list[_JournalSource]]:
    """By statement, since runs may give one problem two ids, or one id to two problems."""
    sources = defaultdict(list)
    for run in runs:
        manifest = run.read_manifest()
        settings = _with_own_prompts(run, manifest)
        sides: dict[str, str] = {}
        for path in (
            *(run.journal(p.stem) for p in manifest.problems),
            *sorted(run.set_aside.glob("*/*.db")),
        ):
            try:
                with closing(Journal.open(path)) as journal:
                    opening = journal.find(Opening, "opening")
            except JournalError as error:
                skipped.append(str(error))
                continue
            if opening is None:
                continue
            if opening.problem.in_lean:
                skipped.append(f"{opening.problem.id!r} is a Lean problem, which gives no examples.")
                continue
            side = split_of(opening.problem.latex, validation)
            # A statement from before a correction is nearly the same problem, and must not cross the split.
            if sides.setdefault(opening.problem.id, side) == side:
                source = _JournalSource(
                    path, opening.problem.id, opening.problem.latex, settings, manifest.simulated
                )
                sources[" ".join(opening.problem.latex.split())].append(source)
    return sources


def _with_own_prompts(run: OutputFolder, manifest: Manifest) -> Settings:
    """Templates that only the folder names could copy this machine's files into the data set."""
    settings = Settings.model_validate(manifest.settings)
    if settings.run.prompts is None or ("run", "prompts") not in (
        reach.key for reach in foreign_reaches(manifest, settings, os.environ)
    ):
        return settings
    log.warning(
        "%s gets the built-in prompts, since you did not start it on this machine. For its own, set "
        "QEDFLOW_RUN__PROMPTS to %a.",
        run.root,
        str(settings.run.prompts),
    )
    return settings.model_copy(update={"run": settings.run.model_copy(update={"prompts": None})})


def _examples(source: _JournalSource, skipped: list[str]) -> list[Example]:
    own = source.settings.run.prompts
    prompts, state = Prompts(own if own and own.is_dir() else None), ProblemState()
    try:
        with closing(Journal.open(source.journal)) as journal:
            journal.verify()
            state.catch_up(journal)
            examples = list(
                ExampleExtractor(journal, state, prompts, source.settings.latex.max_pages).examples()
            )
    except JournalError as error:
        skipped.append(str(error))
        return []
    if examples and state.simulated != source.simulated:  # --restart keeps a rehearsal's journal.
        skipped.append(f"{source.journal} is {'' if state.simulated else 'not '}simulated, unlike its run.")
        return []
    return [example._replace(human_input=state.human_input) for example in examples]


def _distinct(examples: Iterable[Example]) -> tuple[list[Example], int]:
    """Of one proof's copies, the most pessimistic stands, whichever run gave it."""
    kept: dict[tuple[ExampleKind, str, str | None], Example] = {}
    repeats = 0
    for example in examples:
        key = example.kind, example.proof, example.parent
        if earlier := kept.get(key):
            count, repeats = earlier.verifications + example.verifications, repeats + 1
            example = min(earlier, example, key=lambda e: e.score)._replace(
                verifications=count, human_input=earlier.human_input or example.human_input
            )
        kept[key] = example

    def stands(example: Example) -> bool:
        """A critique or repair that passed a proof which another check stopped would teach the miss."""
        return example.score == kept[ExampleKind.PROOFS, example.proof, None].score

    return list(filter(stands, kept.values())), repeats


def _row(example: Example, source: _JournalSource) -> dict[str, object]:
    plain = {"reasoning_field": "reasoning_content", "reasoning_items": ()}
    return {
        "messages": [
            encode_message(m.model_copy(update=plain), send_reasoning=True) for m in example.messages
        ],
        "problem": source.problem,
        "statement": source.statement,
        "sha256": example.proof,
        **({"parent_sha256": example.parent} if example.kind is ExampleKind.REPAIRS else {}),
        **({"reward": example.score / _BEST} if example.kind is ExampleKind.PROOFS else {}),
        **({"findings": list(map(str, example.findings))} if example.kind is ExampleKind.PROOFS else {}),
        "verdict": _VERDICTS[example.score],
        "verifications": example.verifications,
        "model": example.model,
        "human_input": example.human_input,
        "simulated": source.simulated,
    }
