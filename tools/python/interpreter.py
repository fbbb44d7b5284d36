"""The script that confines its own process, and only then reads a model's code from stdin and runs it.

Its arguments are the folders of the packages that the code may import. Import only the standard library.
"""

import ast
import builtins
import contextlib
import linecache
import os
import sys
import traceback
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

if __name__ != "__main__":
    from qedflow.tools import landlock, seccomp
    from qedflow.tools.python import system_calls
else:
    # The script has no site-packages, so it takes its neighbours by path.
    sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[1])]
    landlock, seccomp = __import__("landlock"), __import__("seccomp")
    system_calls = __import__("system_calls")
    del sys.path[-2:]

RAISED, OUT_OF_MEMORY = 121, 122
"""Exit codes."""

_SOURCE = "<code>"
_FRAMES = 6
_NICENESS = 10
_REFUSED = (
    "The sandbox has no network, subprocesses or threads. It can create files in its own folder, "
    "but cannot remove them, make folders or open other files."
)


class _Packages:
    """Finds the permitted packages, though the folder that holds them cannot be listed."""

    def __init__(self, folders: list[Path]) -> None:
        self._specs = {path.name: PathFinder.find_spec(path.name, [str(path.parent)]) for path in folders}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return self._specs.get(name)


def _readable(packages: list[Path]) -> list[str]:
    """Python's own files, one by one where their folder could hold anything else."""
    paths = [*packages, Path("/etc/ld.so.cache"), Path("/dev/urandom")]
    for folder in filter(Path.is_dir, map(Path, sys.path)):
        paths += [path for path in folder.iterdir() if not path.name.endswith("-packages")]
    # Wheels keep their shared libraries beside the package, and the system keeps its own beside libc.
    libraries = {Path(sys.base_prefix, "lib")}
    libraries.update(path for package in packages for path in package.parent.glob(f"*{package.name}.libs"))
    with contextlib.suppress(OSError):
        mapped = Path("/proc/self/maps").read_text().splitlines()
        libraries.update(Path(line.split(maxsplit=5)[-1]).parent for line in mapped if ".so." in line)
    shared = [
        entry.path
        for folder in filter(Path.is_dir, libraries)
        for entry in os.scandir(folder)
        if entry.name.startswith("lib") and ".so" in entry.name and entry.is_file()
    ]
    return [*map(str, paths), *shared]


def _confine(packages: list[Path]) -> None:
    sys.meta_path.append(_Packages(packages))
    os.nice(_NICENESS)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # Short of memory, lose this before the run.
    landlock.restrict(_readable(packages), [".", os.devnull], listed=filter(os.path.isdir, sys.path))
    landlock.drop_capabilities()
    seccomp.allow_only(system_calls.ALLOWED, system_calls.conditions(os.getpid()))


def _execute(source: str) -> None:
    linecache.cache[_SOURCE] = (len(source), None, [f"{line}\n" for line in source.split("\n")], _SOURCE)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    tree = ast.parse(source, _SOURCE)
    last = tree.body[-1] if tree.body else None
    if isinstance(last, ast.Expr):
        tree.body.pop()
    exec(compile(tree, _SOURCE, "exec"), vars(main))
    if isinstance(last, ast.Expr):
        sys.displayhook(eval(compile(ast.Expression(last.value), _SOURCE, "eval"), vars(main)))


def _explain(error: BaseException) -> str:
    """A traceback of the model's own lines: the outermost, and the last few."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _SOURCE]
    lines = ["Traceback (most recent call last):\n"] if frames else []
    if len(frames) > _FRAMES:
        lines += [*traceback.format_list(frames[:1]), f"  [{len(frames) - _FRAMES} more calls]\n"]
        frames = frames[1 - _FRAMES :]
    lines += [*traceback.format_list(frames), *traceback.format_exception_only(error)]
    if isinstance(error, PermissionError) or "can't start new thread" in lines[-1]:
        lines.append(f"{_REFUSED}\n")
    return "".join(lines)


def _main() -> int:
    try:
        _confine([Path(folder) for folder in sys.argv[1:]])
    except (OSError, ValueError) as error:
        sys.stderr.write(f"The sandbox could not be set up, so the code was not run: {error}\n")
        return landlock.LAUNCH_FAILED
    del sys.argv[1:]
    sys.path.append(str(Path.cwd()))
    try:
        _execute(sys.stdin.read())
    except SystemExit:
        raise
    except BaseException as error:  # noqa: BLE001 (whatever the code raises is its result)
        with contextlib.suppress(MemoryError, OSError):
            os.write(2, _explain(error).encode(errors="replace"))
        return OUT_OF_MEMORY if isinstance(error, MemoryError) else RAISED
    return 0


if __name__ == "__main__":
    _script = sys.modules["__main__"]  # Kept alive, since the code gets a __main__ of its own.
    sys.exit(_main())
