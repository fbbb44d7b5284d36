"""``nodes down --release``, for nodes whose Docker socket is a file that does not exist."""

import json
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from recorded import command

from qedflow.infra.nodes import release as releasing
from qedflow.infra.nodes.docker import FOREIGN
from qedflow.infra.nodes.errors import NodeError
from qedflow.infra.nodes.inventory import load_inventory


def noting(word):
    return [sys.executable, "-Sc", "import sys; print(sys.argv[1], file=open('released', 'a'))", word]


def inventory(*commands, shared=None):
    path = Path("rented/nodes.toml")
    path.parent.mkdir()
    lines = [f"release = {json.dumps(shared)}"] if shared else []
    for number, words in enumerate(commands):
        lines += ["[[nodes]]", f'host = "unix://{path.absolute()}.{number}"', f'name = "n{number}"']
        lines += [f"port = 3000{number}", "" if words is None else f"release = {json.dumps(words)}"]
    path.write_text("\n".join(lines))
    return path


def released():
    path = Path("rented/released")
    return sorted(path.read_text().splitlines()) if path.exists() else []


def test_only_the_flag_releases_and_it_releases_nodes_that_cannot_be_reached():
    path = inventory(None, noting("$HOME; {x} *"), shared=noting("{name}"))
    assert "--release" in command("nodes", "down", path).out and released() == []
    done = command("nodes", "down", path, "--release")
    assert (done.code, released()) == (0, ["$HOME; {x} *", "n0"])
    assert "does not answer" in done.out and "n0: released" in done.out and "n1: released" in done.out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (None, "names no command"),
        (["./absent", "secret"], "could not be started"),
        ([sys.executable, "-Sc", "raise SystemExit('no such instance')", "secret"], "1: no such instance"),
    ],
)
def test_a_node_that_stays_rented_is_loud_and_holds_up_no_other(words, cause):
    done = command("nodes", "down", inventory(words, noting("n1")), "--release", "--json")
    assert (done.code, released()) == (1, ["n1"])
    assert [node["released"] for node in json.loads(done.out)["nodes"]] == [False, True]
    assert "n0: NOT RELEASED" in done.err and cause in done.err and "secret" not in done.err + done.out


def test_a_shared_command_runs_once_and_never_for_some_of_its_nodes():
    path = inventory(None, None, shared=noting("all"))
    assert command("nodes", "down", path, "--release", "--node", "n0").code == 2 and released() == []
    assert command("nodes", "down", path, "--release").code == 0 and released() == ["all"]


@pytest.mark.parametrize("words", ["provider delete 1", ["provider", 1], [""], ["a\0"], True])
def test_a_command_that_is_no_list_of_words_is_refused(words):
    done = command("nodes", "down", inventory(words), "--release")
    assert done.code == 2 and "node 1: release: write a list" in done.err


def test_a_node_that_hangs_is_released_and_one_with_a_strangers_server_is_not(monkeypatch):
    nodes, over = load_inventory(inventory(None, None, shared=noting("{name}"))), threading.Event()

    @contextmanager
    def connect(owner, node):
        if node.name == "n0":
            over.wait()
        raise NodeError(FOREIGN)
        yield

    monkeypatch.setattr(releasing, "REMOVAL_SECONDS", 0.3)
    results = releasing.release(nodes, nodes.nodes, connect)
    over.set()
    assert released() == ["n0"] and "--force" in results[1].release_error


def test_a_command_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(releasing, "COMMAND_SECONDS", 0.05)
    done = command("nodes", "down", inventory(["sleep", "60"]), "--release")
    assert done.code == 1 and "sleep was stopped" in done.err


@pytest.mark.parametrize(
    ("commands", "named"), [((None, ["true"]), ["n0"]), ((["true"], ["true"]), []), ((None, None), [])]
)
def test_the_plan_names_a_node_that_would_be_left_rented_when_the_others_are_released(commands, named):
    planned = command("nodes", "plan", "generic", "--inventory", inventory(*commands), "--json")
    assert [it.split()[0] for it in json.loads(planned.out)["warnings"] if "no release" in it] == named
