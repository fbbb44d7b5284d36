"""The doctor's checks on this machine: TeX, disk, memory and Prefect."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import aclosing, suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil

from qedflow.core.config.settings import LatexSettings, Settings
from qedflow.core.diagnosis import Diagnosis, failure, ok, warning
from qedflow.flows.prefect.api import PrefectApi, PrefectRateLimitError, PrefectUnavailableError
from qedflow.tools.latex.compiler import PdfLatex
from qedflow.tools.latex.installation import INSTALL
from qedflow.tools.sandbox import landlock, running

MB = 10**6
LEAST_DISK, AMPLE_DISK = 200 * MB, 2000 * MB
PROBLEM_MEMORY, SUPERVISOR_MEMORY, PREFECT_MEMORY = 130 * MB, 100 * MB, 500 * MB
"""Estimates, for a problem's process, the supervisor, and Prefect's server with its runner."""
SDK_MEMORY = 90 * MB
"""In each process that calls a hosted provider."""
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# It calls for every package that normalising can add.
_SAMPLE = r"""
\section{A trial}
\begin{theorem}\label{main}
For $\bm{x} \in \mathbb{R}^n$, let $\mathscr{F} \coloneqq \llbracket \mathfrak{g} \rrbracket$.
\end{theorem}
\begin{proof}
\begin{enumerate}[(a)] \item See \cref{main} and \url{notes}. \end{enumerate}
\begin{itemize} \item \textcolor{blue}{Erd\H{o}s} \scalebox{1}{wrote} \end{itemize}
\begin{tabular}{l} \toprule this \\ \bottomrule \end{tabular}
\begin{tikzpicture} \draw (0,0) -- (1,1); \end{tikzpicture}
\[ \begin{tikzcd} A \arrow[r] & B \end{tikzcd} \]
\end{proof}
"""
_PAPER = r"""
\usepackage{mathscinet} \let\udot\undefined
\usepackage{bbm,dsfont,newtxtext,mathabx}
\begin{proof} By Mal\cprime cev, $\mathbbm{1} \boxplus \mathds{1} \ne 0$. \end{proof}
"""


async def try_tex(settings: LatexSettings) -> Diagnosis:
    typeset = await PdfLatex(settings).check(_SAMPLE)
    if typeset.shippable:
        return await _try_papers_packages(settings)
    fault = next(finding for finding in typeset.findings if finding.blocking)
    if fault.kind == "timeout":
        return failure("tex", f"One page took over {settings.timeout:g} s.", "Raise latex.timeout.")
    message = f"A manuscript with the usual packages does not compile: {fault.message}"
    return failure("tex", message, f"On Debian or Ubuntu, run: {INSTALL}")


async def _try_papers_packages(settings: LatexSettings) -> Diagnosis:
    """A model can do without these, but a user's paper cannot."""
    typeset = await PdfLatex(settings).check(_PAPER)
    if fault := next((finding for finding in typeset.findings if finding.blocking), None):
        message = f"Answers compile, but not packages that papers often load: {fault.message}"
        return warning("tex", message, f"On Debian or Ubuntu, run: {INSTALL}")
    return ok("tex", "A manuscript with the usual packages compiles.")


def try_landlock() -> Diagnosis:
    version, why = landlock.abi_version(), running.why_unavailable()
    if why is None:
        return ok("landlock", f"Landlock {version} confines TeX, Python, algebra, Lean and agents.")
    if version:
        return warning(
            "landlock", "Landlock confines TeX, but algebra, Lean and agents cannot run here.", why
        )
    return warning(
        "landlock",
        "Landlock is not in force, so Python, algebra, Lean and agents are off. "
        "Only TeX's own rules and an audit of what it opened guard your files.",
        why,
    )


def try_disk(out: Path) -> Diagnosis:
    """It leaves nothing behind, not even the folder."""
    out = out.absolute()
    place = next(path for path in (out, *out.parents) if os.path.lexists(path))
    try:
        with tempfile.NamedTemporaryFile(dir=place, prefix=".qedflow-doctor-") as file:
            file.write(os.urandom(4096))
            file.flush()
            os.fsync(file.fileno())
        free = shutil.disk_usage(place).free
    except OSError as error:
        return failure("disk", f"Cannot write to {out}: {error.strerror}.", "Choose another --out.")
    message = f"{out} is writable, with {free // MB:,} MB free."
    if free >= AMPLE_DISK:
        return ok("disk", message)
    fix = f"Free at least {AMPLE_DISK // MB:,} MB for the journals, or choose another --out."
    return (failure if free < LEAST_DISK else warning)("disk", message, fix)


def try_memory(settings: Settings, problems: int | None) -> Diagnosis:
    live = min(settings.run.max_live, problems or settings.run.max_live)
    sdks = SDK_MEMORY * any(endpoint.provider for endpoint in settings.endpoints.values())
    fixed = SUPERVISOR_MEMORY + sdks + PREFECT_MEMORY * settings.prefect.enabled
    each = PROBLEM_MEMORY + sdks
    needed, available = fixed + live * each, _available_memory()
    message = f"{available // MB:,} MB is available. With {live} live, a run needs about {needed // MB:,} MB."
    if available >= needed:
        return ok("memory", message)
    if (fit := (available - fixed) // each) >= 1:
        return warning("memory", message, f"Set run.max_live = {fit}, or add memory.")
    return failure("memory", message, "Add memory.")


def _available_memory() -> int:
    """In a container, psutil sees the host's."""
    limits = [psutil.virtual_memory().available]
    for name in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits)


async def try_prefect(settings: Settings, environ: Mapping[str, str]) -> Diagnosis:
    if not settings.prefect.enabled:
        return ok("prefect", "Prefect is switched off, so a run has no UI.")
    try:
        version = metadata.version("prefect")
    except metadata.PackageNotFoundError:
        return failure(
            "prefect", "Prefect is not installed.", "Reinstall qedflow, or set prefect.enabled = false."
        )
    if not (url := environ.get("PREFECT_API_URL")):
        return ok("prefect", f"Prefect {version} is installed. A run starts its own server.")
    # Neither the address nor the server's words are shown: either can hold a login.
    fix = (
        "Check PREFECT_API_URL, which usually ends in /api, and PREFECT_API_KEY or PREFECT_API_AUTH_STRING. "
        "Or unset it, and a run starts its own server."
    )
    with suppress(PrefectUnavailableError, TimeoutError, httpx.InvalidURL, ValueError):
        async with aclosing(PrefectApi(url, environ)) as api, asyncio.timeout(15):
            # /health needs no login, and the UI answers any GET, so count the flows.
            try:
                answers = isinstance(await api.request("POST", "/flows/count", {}), int)
            except PrefectRateLimitError:
                answers = True
            if answers:
                return ok("prefect", f"Prefect {version} is installed, and {urlsplit(url).hostname} answers.")
    return failure("prefect", "The server at PREFECT_API_URL does not answer, or refuses the login.", fix)
