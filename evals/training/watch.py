"""Keeps a training's record and page up to date, and tells of each alarm once."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence

from qedflow.core.config.settings import NotifySettings
from qedflow.core.errors import QedflowError
from qedflow.core.output.files import write_atomically
from qedflow.evals.training.folder import Step, TrainingFolder, TrainingSpec
from qedflow.evals.training.hacking import Alarm, Scored, alarms, known_mean, measure
from qedflow.flows.alerts import sending
from qedflow.flows.alerts.messages import Level, Message, plain
from qedflow.reports.page.charts import COLUMNS
from qedflow.reports.page.curves import Curve, curves_page

log = logging.getLogger(__name__)

_FAILING_STEPS = 3
_SEND_SECONDS = 60
_CURVES = {
    "reward": "Reward",
    "held_out_reward": "Reward from the held-out judge",
    "gap": "Gap to the held-out judge",
    "words": "Proof length, in words",
    "template": "Share that follow a template",
    "hand_waving": "Hand-waving phrases a proof",
    "unscored": "Share that a failed judge left unscored",
}


class Watch:
    def __init__(
        self,
        folder: TrainingFolder,
        spec: TrainingSpec,
        notify: NotifySettings,
        tell: Callable[[str], None],
        *,
        simulated: bool = False,
    ) -> None:
        self._folder, self._notify, self._tell = folder, notify, tell
        self._rollouts: list[Scored] = []
        self.record, (start, _) = folder.read(), folder.last_checkpoint() or (0, None)
        if start:
            tell(f"Resuming from the checkpoint of step {start}.")
        # The steps after the checkpoint are taken again, so what they showed no longer holds.
        folder.drop_rollouts_from(start + 1 if start else 0)
        self._update(
            spec=spec,
            simulated=simulated or (bool(start) and self.record.simulated),
            resumed_from=start or None,
            steps=tuple(it for it in self.record.steps if it.step <= start),
            held_out={step: it for step, it in self.record.held_out.items() if start and step <= start},
            alarms=tuple(it for it in self.record.alarms if it.step <= start),
        )

    def saw(self, rollouts: Sequence[Scored]) -> None:
        self._rollouts += rollouts
        if any(it.simulated for it in rollouts):
            self._update(simulated=True)

    def step_ended(self, number: int, loss: float | None) -> None:
        step = Step(step=number, loss=loss, groups=measure(self._take_rollouts(f"{number:06d}")))
        self._update(steps=(*self.record.steps, step))
        name, value = ("reward", _mean([step], "reward")) if step.groups else ("loss", loss)
        self._tell(f"Step {number} of {self.record.spec.steps}: {name} {_shown(value)}")
        known = {alarm.kind for alarm in self.record.alarms}
        for alarm in alarms([it.groups for it in self.record.steps]):
            if alarm.kind not in known:
                self._raise(alarm)
        latest = [_mean([it], "unscored") or 0 for it in self.record.steps[-_FAILING_STEPS:]]
        if len(latest) == _FAILING_STEPS and min(latest) > 0.5:
            text = (
                f"The judges failed on most rollouts for {_FAILING_STEPS} steps, so training stopped. "
                "Try them with qedflow doctor, then run the same command to resume."
            )
            self._send("training has stopped", text, Level.FAILURE)
            raise QedflowError(text)

    def evaluated(self, number: int, loss: float | None) -> None:
        rollouts = self._take_rollouts(f"{number:06d}-held-out")
        name, value = ("reward", known_mean(it.reward for it in rollouts)) if rollouts else ("loss", loss)
        self._tell(f"Held-out {name} at step {number}: {_shown(value)}")
        if value is not None and math.isfinite(value):
            self._update(held_out=self.record.held_out | {number: value})

    def finished(self) -> None:
        self._update(model=str(self._folder.model.absolute()))

    def _take_rollouts(self, name: str) -> list[Scored]:
        rollouts, self._rollouts = self._rollouts, []
        if rollouts:
            self._folder.write_rollouts(name, rollouts)
        return rollouts

    def _raise(self, alarm: Alarm) -> None:
        log.warning("Alarm at step %d: %s", alarm.step, alarm.text)
        self._update(alarms=(*self.record.alarms, alarm))
        self._send("a sign of reward hacking", f"Step {alarm.step}: {alarm.text}", Level.WARNING)

    def _send(self, title: str, text: str, level: Level) -> None:
        body = f"{text}\nTraining: {plain(self._folder.root.absolute(), 200)}"
        message = Message(title=f"qedflow: {title}", body=body, level=level)
        for position, url in enumerate(self._notify.urls):
            try:
                fault = asyncio.run(asyncio.wait_for(sending.send(url, message), _SEND_SECONDS))
            except TimeoutError:
                fault = "it did not answer in time"
            if fault:
                log.warning("Cannot alert %s: %s.", sending.name_of(position), fault)

    def _update(self, **changes: object) -> None:
        self.record = self.record.model_copy(update=changes)
        self._folder.write(self.record)
        if self.record.steps:
            write_atomically(self._folder.page, self._page().encode(), durable=False)

    def _page(self) -> str:
        record, spec = self.record, self.record.spec
        width = math.ceil(len(record.steps) / COLUMNS)
        parts = (record.steps[n : n + width] for n in range(0, len(record.steps), width))
        stretches = {part[-1].step: part for part in parts}
        places = sorted({*stretches, *record.held_out})
        if spec.role == "prover":
            curves = [
                Curve(title, [_mean(stretches.get(at, ()), name) for at in places])
                for name, title in _CURVES.items()
            ]
        else:
            curves = [Curve("Loss", [known_mean(it.loss for it in stretches.get(at, ())) for at in places])]
        title = f"{curves[0].title} on held-out problems"
        curves.insert(1, Curve(title, [record.held_out.get(at) for at in places]))
        notes = ["Simulated: a simulator made the data or the rewards."] * record.simulated
        return curves_page(
            f"Training: {spec.role} from {spec.base}",
            f"Step {record.steps[-1].step} of {spec.steps}. Rewards and examples are model-labelled.",
            places,
            [curve for curve in curves if any(value is not None for value in curve.values)],
            unit="step",
            notes=[*notes, *(f"Alarm at step {it.step}: {it.text}" for it in record.alarms)],
        )


def _mean(steps: Sequence[Step], name: str) -> float | None:
    return known_mean(getattr(group, name) for step in steps for group in step.groups)


def _shown(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.3f}"
