"""What this user's own start of a run asked for. A folder may come from anyone, so its word is not enough.

It covers ``run.on_end``, the files of the context, and every setting that ``reach.py`` finds.
"""

import logging
import os
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from qedflow.core.config.given import dotted
from qedflow.core.config.loading import CONFIG_NAME, load_keys, load_stated
from qedflow.core.config.reach import (
    Reach,
    context_reaches,
    keys_from_variables,
    reaches,
    usual_for_providers,
)
from qedflow.core.config.settings import Settings
from qedflow.core.context.sources import ContextSource, from_settings
from qedflow.core.errors import ConfigError, DiskFullError
from qedflow.core.frozen import Frozen, sha256
from qedflow.core.output.files import write_atomically
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.manifest import Manifest
from qedflow.core.output.private import is_private, private_places
from qedflow.core.wording import printable

log = logging.getLogger(__name__)

_KEYS = (("run", "on_end"), ("context",))
_NOT_YOURS = "no start of yours on this machine asked for"


class OwnStart(Frozen):
    config: Path | None = None
    """The file that this user chose, which may have been edited since."""
    on_end: tuple[str, ...] = ()
    reaches: frozenset[str] = frozenset()
    """As digests, since some are secrets."""

    @property
    def file(self) -> Path | None:
        return self.config if self.config is not None and self.config.is_file() else None

    def asks_now(self, environ: Mapping[str, str]) -> Settings:
        return load_keys(self.file, environ, _KEYS)


def own_start(run_id: str) -> OwnStart:
    for path in _paths(run_id):
        with suppress(OSError, ValidationError):
            if is_private(path.parent):
                return OwnStart.model_validate_json(path.read_bytes())
    return OwnStart()


def remember_start(
    manifest: Manifest, settings: Settings, config: Path | None, *, resumed: bool = False
) -> None:
    """``settings`` are the user's own, or have been through ``with_own_command`` and ``require_own``."""
    run_id, before = manifest.run_id, own_start(manifest.run_id).reaches
    found = [*_reaches(manifest, settings, os.environ), Reach(("input",), manifest.input, unused=True)]
    digests = {_digest(run_id, reach): reach for reach in found}
    # A resume has not checked what it does not use, so that must not become the user's own.
    own = (it for it, reach in digests.items() if it in before or not (resumed and reach.unused))
    if not _save(run_id, OwnStart(config=config, on_end=settings.run.on_end, reaches=frozenset(own))):
        log.warning(
            "There is nowhere private to note that this run's settings are yours, so its problems may refuse "
            "their addresses and paths, and leave out run.on_end. Set XDG_STATE_HOME to such a folder."
        )


def remember_config(run_id: str, config: Path) -> None:
    _save(run_id, own_start(run_id).model_copy(update={"config": config}))


def config_for_new_runs(folder: OutputFolder, found: Path | None, named: Path | None) -> Path | None:
    """A file that only lies in a run's folder may have come with it."""
    if named is None and found == folder.root / CONFIG_NAME and folder.manifest.exists():
        return found if own_start(folder.read_manifest().run_id).config == found else None
    return found


def with_own_command(settings: Settings, manifest: Manifest, environ: Mapping[str, str]) -> Settings:
    own = own_start(manifest.run_id)
    if settings.run.on_end == own.on_end:
        return settings
    run = settings.run.model_copy(update={"on_end": own.asks_now(environ).run.on_end})
    return settings.model_copy(update={"run": run})


def dropped_command(manifest: Manifest, settings: Settings) -> list[str]:
    """A warning, if the last start had a ``run.on_end`` that is not this user's."""
    had = Settings.model_validate(manifest.settings).run.on_end
    if not had or settings.run.on_end or had == own_start(manifest.run_id).on_end:
        return []
    return [
        f"run.on_end will not run, since {_NOT_YOURS} it: {printable(shlex.join(had))}. If you want it, "
        "set QEDFLOW_RUN__ON_END, or name a file that has it with --config."
    ]


def foreign_reaches(
    manifest: Manifest,
    settings: Settings,
    environ: Mapping[str, str],
    flags: Iterable[ContextSource] = (),
    input: Path | None = None,
) -> list[Reach]:
    """What only the folder asks for. ``input`` is given if a statement is to be read from it."""
    own, found = own_start(manifest.run_id), _reaches(manifest, settings, environ)
    found += [Reach(("input",), input)] if input else []
    new = [it for it in found if not it.unused and _digest(manifest.run_id, it) not in own.reaches]
    if not new:
        return []
    stated = load_stated(own.file, environ)
    usual = set(usual_for_providers(settings, stated, environ))
    given = context_reaches((*flags, *from_settings(own.asks_now(environ).context)))
    return [it for it in new if not (it.key in usual or it in given or it.is_in(stated))]


def require_own(
    manifest: Manifest,
    settings: Settings,
    environ: Mapping[str, str],
    flags: Iterable[ContextSource] = (),
    input: Path | None = None,
) -> None:
    if foreign := foreign_reaches(manifest, settings, environ, flags, input):
        lines = "".join(f"\n  {dotted(it.key)} = {it.text()}" for it in foreign)
        raise ConfigError(
            f"The folder could send your keys or files elsewhere, since {_NOT_YOURS} these:{lines}\n"
            "If they are what you want, give the folder to qedflow resume with --trust. Otherwise name your "
            "own settings with --config."
        )


def _reaches(manifest: Manifest, settings: Settings, environ: Mapping[str, str]) -> list[Reach]:
    from_variables = set(keys_from_variables(settings, environ))
    named = [reach for reach in reaches(settings) if reach.key not in from_variables]
    return named + context_reaches((*manifest.context, *from_settings(settings.context)))


def _digest(run_id: str, reach: Reach) -> str:
    return sha256(ascii((run_id, reach.key, reach.text(with_secrets=True))))


def _paths(run_id: str) -> list[Path]:
    return [place / f"{sha256(ascii(run_id))[:32]}.json" for place in private_places("starts")]


def _save(run_id: str, start: OwnStart) -> bool:
    for path in _paths(run_id):
        with suppress(OSError, ValueError, DiskFullError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if is_private(path.parent):
                write_atomically(path, start.model_dump_json().encode())
                return True
    return False
