"""The doctor's check on Lean: the judge must pass a true proof and refuse a false one."""

import asyncio

from qedflow.core.config.settings import LeanSettings
from qedflow.core.diagnosis import Diagnosis, failure, ok, warning
from qedflow.core.errors import ConfigError
from qedflow.tools.lean.installation import NoLeanError
from qedflow.tools.lean.judge import SandboxedLean, kernel_caution

_STATEMENT = "theorem right : 1 + 1 = 2 := sorry\ntheorem wrong : False := sorry\n"
_PROOF = "theorem right : 1 + 1 = 2 := rfl\naxiom given : False\ntheorem wrong : False := given\n"


async def try_lean(settings: LeanSettings) -> Diagnosis:
    # Lean is optional until the settings name a project.
    broken = failure if settings.project else warning
    try:
        lean = await asyncio.to_thread(SandboxedLean, settings)
    except ConfigError as error:
        if isinstance(error, NoLeanError) and not settings.project:
            return ok("lean", f"Only Lean problems and formalising need Lean. {error}")
        return broken("lean", "Lean will be off.", str(error))
    verdict = await lean.judge(_STATEMENT, _PROOF)
    if set(verdict.faults) != {"wrong"}:
        return broken("lean", f"The Lean judge failed its test. {verdict.reason}", "See docs/lean.md.")
    libraries = f"the libraries of {settings.project}" if settings.project else "no Mathlib (lean.project)"
    found = f"The judge works with Lean {verdict.version} in {lean.installation.prefix}, and {libraries}."
    if caution := kernel_caution(verdict.version):
        return warning("lean", f"{found} {caution}", "Use a newer Lean if you can.")
    return ok("lean", found)
