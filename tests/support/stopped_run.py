"""A run that has stopped, for a test to steer."""

import time
from dataclasses import replace

from recorded import Recorded, answer

from qedflow.core.clock import Deadline
from qedflow.core.config.settings import Settings
from qedflow.core.frozen import sha256
from qedflow.core.gate.checks import Ruling
from qedflow.core.journal.records import Status, Stop
from qedflow.core.output.results import Entry
from qedflow.core.search.drafts import Draft
from qedflow.flows.run.blanks import write_blanks
from qedflow.flows.run.opening import RunSpec, claim_folder
from qedflow.reports.data.view import RunView

PROOF = "\\documentclass{article}\\begin{document}It is so.\\end{document}"


class Stopped(Recorded):
    """``done`` has an accepted proof, and ``open`` has not started."""

    def __init__(self, root, **settings):
        super().__init__(root, "done", "open", **{"run": {"strategy": "rlcr"}} | settings)
        self.change(deadline=Deadline.starting(time.time() - 1, 3600))
        self.problems = [problem.state.opening.problem for problem in self.view.problems.values()]
        write_blanks(self.folder, self.problems)
        shared = {"key": "r1", "sha256": sha256(PROOF)}
        rows = Draft(compiles=True, pages=1, **shared), Ruling(accepted=True, reason="Passed.", **shared)
        self.append("done", Status(), *rows, Status(stop=Stop.ACCEPTED), texts=[PROOF])
        self.folder.files.write(self.folder.tex("p0"), PROOF.encode())
        names = {"id": "done", "file": "p0.tex", "sha256": sha256(PROOF)}
        self.folder.update_results([Entry(state="finished", answer="accepted", reason="", pages=1, **names)])

    def change(self, **fields):
        self.folder.write_manifest(self.folder.read_manifest().model_copy(update=fields))

    @property
    def view(self):
        return RunView(self.folder)

    def state(self, name):
        return next(problem.state for problem in self.view.problems.values() if problem.id == name)

    def steer(self, verb, *arguments):
        return answer("steer", verb, self.root, *arguments)

    def claimed(self, **changes):
        """What ``qedflow run`` would work on, given the first input again."""
        manifest = self.view.manifest
        settings = Settings.model_validate(manifest.settings)
        spec = RunSpec(manifest.input, self.folder, self.problems, settings, manifest.config, time.time())
        with claim_folder(replace(spec, **changes)) as claimed:
            return {problem.id: problem.latex for problem in claimed.problems}
