"""One round of an agent, as a confined process tree."""

import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from qedflow.core.agent import STATUS, TOKEN_VARIABLE, Assignment, Delivery
from qedflow.core.config.settings import AgentSettings
from qedflow.core.errors import ConfigError, InputError
from qedflow.core.output.files import naming_full_disk
from qedflow.tools.agent.launch import readable, resolve_agent, search_path
from qedflow.tools.agent.workspace import Workspace
from qedflow.tools.latex.compiler import MAX_BYTES
from qedflow.tools.sandbox.profile import Profile
from qedflow.tools.sandbox.running import SandboxError, run

_MOST_OUTPUT_BYTES = 2**30
_MOST_FILES = 200_000
_THREADS_PER_PROCESS = 16
_PLACEHOLDER = re.compile(r"\{(url|home|work|context_tokens)\}")


class ConfinedAgent:
    """Implements ``Agent``."""

    def __init__(self, settings: AgentSettings, workspaces: Path) -> None:
        self._settings = settings
        self._workspaces = workspaces

    async def run(self, assignment: Assignment) -> Delivery:
        space = Workspace(self._workspaces.absolute() / assignment.workspace)
        agent = _filled_in(resolve_agent(self._settings), assignment, space)
        if assignment.forget:
            space.set_home_aside()
        space.begin(assignment.round, assignment.task, assignment.files, agent.files)
        space.put_context(assignment.context)
        try:
            with naming_full_disk(space.root):
                profile, task = _profile(agent, assignment, space), assignment.task.encode()
                done = await run(profile, agent.command, space.work, stdin=task, log=space.output)
        except SandboxError as error:
            raise ConfigError(f"The agent's sandbox failed: {error}. Correct [agent], then retry.") from None
        finally:
            space.restore_access()
        left = {"output": space.last_output()}
        with suppress(InputError):
            left["status"] = space.read(STATUS, 10_000)
        try:
            left["manuscript"] = space.read(assignment.manuscript, MAX_BYTES)
        except InputError as error:
            left["fault"] = str(error).rstrip(".")
        if limit := done.limit_met:
            with naming_full_disk(space.output), space.output.open("a") as log:
                print(f"\n{limit}", file=log)
            words = limit.words.removeprefix(f"{profile.name} ").partition(".")[0]
            return Delivery(exit_code=None, limit="" if limit.is_time else words, **left)
        return Delivery(exit_code=done.exit_code if done.exit_code >= 0 else 128 - done.exit_code, **left)


def _filled_in(agent: AgentSettings, assignment: Assignment, space: Workspace) -> AgentSettings:
    values = {
        "url": assignment.url,
        "home": space.home,
        "work": space.work,
        "context_tokens": assignment.context_tokens,
    }

    def fill(text: str) -> str:
        return _PLACEHOLDER.sub(lambda found: str(values[found[1]]), text)

    return agent.model_copy(
        update={
            "command": tuple(map(fill, agent.command)),
            "env": {name: fill(value) for name, value in agent.env.items()},
            "files": {name: fill(text) for name, text in agent.files.items()},
        }
    )


def _profile(agent: AgentSettings, assignment: Assignment, space: Workspace) -> Profile:
    token = assignment.token.get_secret_value()
    environment = {
        "PATH": search_path(agent),
        "HOME": str(space.home),
        "TMPDIR": str(space.temporary),
        "GIT_CONFIG_NOSYSTEM": "1",  # Git stops at a configuration that it may not read.
        "TAR_OPTIONS": "--no-same-owner",  # As root, tar fails where it may not set owners.
        "DO_NOT_TRACK": "1",
        "OPENAI_BASE_URL": assignment.url,
        "OPENAI_API_KEY": token,
        TOKEN_VARIABLE: token,
    }
    bridge = urlsplit(assignment.url)
    return Profile(
        name="The agent",
        read=(*readable(agent), space.task),
        write=(space.home, space.temporary, "/dev/ptmx"),
        variables=environment | agent.env,
        seconds=assignment.seconds,
        latest=assignment.seconds,
        memory_mb=agent.memory_mb,
        processes=agent.processes,
        threads=max(1024, _THREADS_PER_PROCESS * agent.processes),
        output_bytes=_MOST_OUTPUT_BYTES,
        disk_mb=agent.disk_mb,
        files=_MOST_FILES,
        merge_errors=True,
        run_written=True,
        niceness=0,
        connect=(bridge.hostname or "", bridge.port or 0),
        network=agent.network,
    )
