"""What a user should know about the strength of a run's gate, before it starts."""

import logging

from qedflow.core.manifest import Manifest
from qedflow.core.settings import Settings
from qedflow.tools.python.sandbox import why_unavailable

log = logging.getLogger(__name__)


def gate_notices(settings: Settings) -> list[str]:
    notices = []
    families = {settings.endpoints[name].model_family for name in settings.judges}
    if settings.gate.panel and len(families) == 1:
        notices.append(
            f"Every referee is of one model family ({families.pop()}), so the false-acceptance budget covers "
            "independent errors only. Add another family to gate.referees if you can."
        )
    if settings.gate.citations and settings.run.offline:
        folder = f" beyond the folder {settings.literature.papers}" if settings.literature.papers else ""
        notices.append(
            f"Offline: citations are not looked up{folder}. Results list those that went unchecked."
        )
    if settings.tools.python and (why := why_unavailable()):
        notices.append(f"The Python tool is off. {why}")
    return notices


def with_gate_notices(manifest: Manifest, settings: Settings) -> Manifest:
    """They are also logged, for whoever starts the run."""
    for notice in (notices := gate_notices(settings)):
        log.warning("%s", notice)
    return manifest.model_copy(update={"notes": tuple(dict.fromkeys((*manifest.notes, *notices)))})
