"""The script that reads a model's code from stdin and runs it, inside the sandbox.

Its arguments are the folders of the packages that the code may import. Import only the standard library.
"""

import ast
import builtins
import contextlib
import linecache
import os
import sys
import traceback
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

RAISED, OUT_OF_MEMORY = 121, 122
"""Exit codes."""

_SOURCE = "<code>"
_FRAMES = 6
_REFUSED = "The sandbox has no network, subprocesses or threads, and no files beyond its own folder."


class _Packages:
    """Finds the permitted packages, though the folder that holds them cannot be listed."""

    def __init__(self, folders: list[Path]) -> None:
        self._specs = {it.name: spec_from_file_location(it.name, it / "__init__.py") for it in folders}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return self._specs.get(name)


def _execute(source: str) -> None:
    linecache.cache[_SOURCE] = (len(source), None, [f"{line}\n" for line in source.split("\n")], _SOURCE)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = "script.py"  # A paper's scripts find their data by it.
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
    sys.meta_path.append(_Packages([Path(folder) for folder in sys.argv[1:]]))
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
