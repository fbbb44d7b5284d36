"""How other commands find the ``qedflow serve`` of a folder."""

import time
from collections.abc import Callable, Mapping

from pydantic import ValidationError

from qedflow.core.frozen import Frozen
from qedflow.core.output.files import write_atomically
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.login import PASSWORD_VARIABLE, find_login, host_lock
from qedflow.flows.prefect.api import PrefectApi

_START_SECONDS = 300


class ServeProcess(Frozen):
    pid: int
    api_url: str
    deployment: str

    def api(self, folder: OutputFolder, environ: Mapping[str, str]) -> PrefectApi:
        def password() -> str:
            """At every request, because a restarted server has a new one."""
            login = find_login(folder)
            return login.password if login else environ.get(PASSWORD_VARIABLE, "").strip()

        return PrefectApi(self.api_url, environ, password=password)


def announce(folder: OutputFolder, served: ServeProcess) -> None:
    write_atomically(folder.prefect / "served.json", served.model_dump_json().encode())


def find_served(folder: OutputFolder) -> ServeProcess | None:
    try:
        served = ServeProcess.model_validate_json((folder.prefect / "served.json").read_bytes())
    except (OSError, ValidationError):
        return None
    return served if host_lock(folder).holder() == served.pid else None


def wait_for_served(folder: OutputFolder, on_wait: Callable[[], None]) -> ServeProcess | None:
    """One that is still starting holds the host lock. So does a run, which also holds the run lock."""
    for second in range(_START_SECONDS):
        if find_served(folder) or host_lock(folder).holder() in (None, folder.run_lock().holder()):
            break
        if second == 0:
            on_wait()
        time.sleep(1)
    return find_served(folder)
