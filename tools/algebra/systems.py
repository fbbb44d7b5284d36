"""The algebra systems: how each is found, started and described, and how it reports an error."""

import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from qedflow.core.config.settings import Settings

SCRIPT, HALF_MEMORY = "{script}", "{half_memory}"
"""In arguments: the script's path, and megabytes. A system that is given no path reads standard input."""


@dataclass(frozen=True, kw_only=True)
class System:
    name: str
    """Of its tool."""
    title: str
    suffix: str
    programs: tuple[str, ...]
    """The names that it may have on PATH."""
    arguments: tuple[str, ...]
    description: str
    install: str
    trial: str
    """A script that prints 641, for the doctor."""
    error: str = ""
    """How a line begins that reports an error, in a system that may then go on or exit with 0."""
    lacks: str = ""
    """What it prints when a script asks for a package or a file that is not there."""
    noise: bytes = b""
    """What it prints that tells a reader nothing."""


_APT = "apt-get install --no-install-recommends"
SYSTEMS = (
    System(
        name="pari_gp",
        title="PARI/GP",
        suffix=".gp",
        programs=("gp",),
        # Without recover=0 it would go on after an error, and exit with 0.
        arguments=(
            *("-q", "-f", "-D", "recover=0", "-D", "breakloop=0", "-D", "debugmem=0"),
            *("-D", "nbthreads=1", "-D", f"parisizemax={HALF_MEMORY}M"),
        ),
        description="for number theory: factoring, number fields, elliptic curves, modular forms and "
        "L-functions. Put braces around a statement that takes several lines. It stops at the first error.",
        install=f"{_APT} pari-gp",
        trial="print(factor(2^32 + 1)[1, 1])",
        error=r" *\*\*\* +Warning: run-away",
        lacks=r"error opening (?:elldata|galois|galpol|seadata|nflistdata|input file)",
    ),
    System(
        name="gap",
        title="GAP",
        suffix=".g",
        programs=("gap",),
        arguments=("-q", "-b", "-r", "--quitonbreak", "-x", "4096"),
        description="for groups, characters and representations. End each statement with ; to see its "
        "value, or with ;; to hide it. It stops at the first error.",
        install=f"{_APT} gap-core gap-smallgrp gap-transgrp gap-primgrp",
        trial='Print(Size(SymmetricGroup(6)) - 79, "\\n");',
        error=r".*Syntax error: ",
        lacks=r"package is not available|library is required|must exist and be readable"
        r"|Variable: '(?:All|One|Nr|Number)?SmallGroups?' must",
        # Each quotes a whole line of the script. A variable that is still unbound when used is an error.
        noise=rb"Syntax warning: Unbound global variable[^\n]{0,200}\n[^\n]{0,40000}\n[ \t]*\^+\n",
    ),
    System(
        name="singular",
        title="Singular",
        suffix=".sing",
        programs=("Singular",),
        arguments=("-q", "--no-rc", "--no-tty", "--no-shell", "--cntrlc=q", "--random=1", SCRIPT),
        description="for polynomial ideals and modules: Groebner bases, elimination, dimension, primary "
        'decomposition (LIB "primdec.lib";) and resolutions. End each statement with a semicolon. '
        "Use bigint for large integers.",
        install=f"{_APT} singular-ui singular-modules singular-data",
        trial='LIB "primdec.lib"; ring r = 0, x, dp; vdim(std(ideal(x641)));',
        error=r".*?   \? |// \*\* int overflow",
        lacks=r"cannot open \S*\.lib",
    ),
    System(
        name="nauty",
        title="nauty",
        suffix=".sh",
        programs=("nauty-geng", "geng"),
        arguments=("-euo", "pipefail", SCRIPT),
        description="for graphs, as a bash script with geng, genbg, gentreeg, gentourng, directg, pickg, "
        "countg, planarg, labelg, showg and dreadnaut. Each explains itself with -help. For example: "
        "geng -cq 8 | countg -q --g. It stops at the first command that fails, so cut a pipe short with "
        "sed -n 1,5p and not with head.",
        install=f"{_APT} nauty",
        trial="echo $(($(geng -cq 7 | wc -l) - 212))",
        error=r">E |.*: command not found$",  # Bash goes on after a failure inside $(...).
        lacks=r": command not found",
    ),
    System(
        name="z3",
        title="z3",
        suffix=".smt2",
        programs=("z3",),
        arguments=("-smt2", SCRIPT),
        description="in SMT-LIB 2, to decide constraints over booleans, integers, reals and bit-vectors. "
        "Ask for a model only if the answer is sat. The answer unknown shows nothing.",
        install="pip install z3-solver",
        trial="(declare-const n Int) (assert (= (* 5 n) 3205)) (check-sat) (eval n)",
        error=r'\(error "|unsupported$',
    ),
    System(
        name="sage",
        title="Sage",
        suffix=".sage",
        programs=("sage",),
        arguments=(SCRIPT,),
        description="for what the other systems lack. It is slow to start. Only what you print is shown.",
        install=f"{_APT} sagemath",
        trial="print(factor(2^32 + 1)[0][0])",
        lacks=r"ModuleNotFoundError|FeatureNotPresentError",
    ),
    System(
        name="macaulay2",
        title="Macaulay2",
        suffix=".m2",
        programs=("M2",),
        arguments=("--script", SCRIPT),
        description="for commutative algebra and algebraic geometry. Only what you print is shown.",
        install=f"{_APT} macaulay2",
        trial="R = QQ[x]; print degree ideal(x^641)",
        lacks=r"file not found on path",
    ),
)
SMALL_GROUPS = "smallgrp"
_GAP_LIBRARIES = {
    SMALL_GROUPS: "the small groups (AllSmallGroups(n), SmallGroup(n, i), IdGroup(G))",
    "transgrp": "the transitive groups",
    "primgrp": "the primitive groups",
    "ctbllib": "character tables",
}


@dataclass(frozen=True)
class Installed:
    system: System
    program: Path

    @property
    def folders(self) -> list[Path]:
        """Its own installation, as far as that is sure to hold none of the user's files."""
        place = self.program.resolve().parent
        home = Path("~").expanduser().resolve()
        root = place.parent if place.name == "bin" else place
        if self.system.name == "z3" or home.is_relative_to(root) or root == home / ".local":
            return []
        if place.name == "bin":
            return [root / name for name in ("bin", "lib", "lib64", "libexec", "share")]
        # Such as gap-4.13. A program may also lie among the user's downloads or scripts.
        is_its_own = root.name.lower().startswith(self.system.name.partition("_")[0])
        return [root] if is_its_own and not Path.cwd().is_relative_to(root) else []

    @property
    def libraries(self) -> list[str]:
        """GAP's libraries of groups, which are packages of their own."""
        place = self.program.resolve().parent
        roots = (place, place.parent / "share/gap", place.parent / "lib/gap")
        found = [path.name.lower() for root in roots for path in root.glob("pkg/*")]
        return [name for name in _GAP_LIBRARIES if any(package.startswith(name) for package in found)]

    @property
    def description(self) -> str:
        system = self.system
        held = [_GAP_LIBRARIES[name] for name in self.libraries] if system.name == "gap" else []
        libraries = f" Its libraries hold {', '.join(held)}." if held else ""
        return f"Run {system.title} ({system.suffix}), {system.description}{libraries}"


def find_systems(settings: Settings) -> dict[str, Installed]:
    """Those that are installed and wanted. It starts none of them."""
    found = {}
    for system in SYSTEMS if settings.offers_algebra else ():
        # z3 comes with qedflow, whose environment need not be on PATH.
        places = (sysconfig.get_path("scripts"), None) if system.name == "z3" else (None,)
        paths = (shutil.which(name, path=place) for place in places for name in system.programs)
        if system.name not in settings.algebra.without and (path := next(filter(None, paths), None)):
            found[system.name] = Installed(system, Path(path).absolute())
    return found
