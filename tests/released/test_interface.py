"""What a released graphc offered is still there. `python -m tests.released.test_interface` prints today's list."""

import inspect
import json

import numpy as np
import pytest
import typer

import graphc as gc
from graphc.cli.main import app
from graphc.passes.registry import PASSES
from tests.helpers import assert_close
from tests.released import cases, cases_v2

pytestmark = pytest.mark.usefixtures("quick_compiler")

each_release = pytest.mark.parametrize("release", [cases.V1, cases_v2.V2], ids=["v1", "v2"])


def parameters(function):
    """The names that may be given by position, then `*`, then the others."""
    every = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    words = {p.name: p.name if p.default is p.empty else f"{p.name}=" for p in every}
    by_name = [p.name for p in every if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    return [*(word for name, word in words.items() if name not in by_name), "*", *(words[name] for name in by_name)]


def public_things():
    things = {name: getattr(gc, name) for name in gc.__all__}
    for owner, thing in list(things.items()):
        if inspect.isclass(thing) or inspect.ismodule(thing):
            names = getattr(thing, "__all__", None) or [*dir(thing), *getattr(thing, "__dataclass_fields__", ())]
            things |= {f"{owner}.{name}": getattr(thing, name, None) for name in names if not name.startswith("_")}
    return dict(sorted(things.items()))


def interface():
    found = {}
    for name, thing in public_things().items():
        if inspect.isfunction(thing) or inspect.isclass(thing):
            found[name] = parameters(thing)
        elif not inspect.isroutine(thing):  # those come from Python's own classes
            found[name] = ["*"]
    for name, command in typer.main.get_command(app).commands.items():
        found[f"graphc-{name}"] = [
            "*",
            *(f"{flag}=" for p in command.params for flag in (*p.opts, *p.secondary_opts) if flag[0] == "-"),
        ]
    return found


@each_release
def test_released_names_and_arguments_remain(release):
    today = interface()
    for name, *words in map(str.split, (release / "interface.txt").read_text().splitlines()):
        now, places = today[name], words.index("*")
        assert [word.rstrip("=") for word in now[:places]] == [word.rstrip("=") for word in words[:places]], name
        assert all(word in now or f"{word}=" in now for word in words), name
        assert all(word in words or word.endswith("=") for word in now), f"{name} has a new required argument"


def defaults():
    """Each argument's and flag's default that is a plain value."""
    found = {}
    for name, thing in public_things().items():
        if inspect.isfunction(thing) or inspect.isclass(thing):
            found |= {f"{name} {p.name}": p.default for p in inspect.signature(thing).parameters.values()}
    for name, command in typer.main.get_command(app).commands.items():
        found |= {f"graphc-{name} {p.opts[0]}": p.default for p in command.params}
    return {name: repr(x) for name, x in found.items() if isinstance(x, int | float | str | tuple | None)}


@each_release
def test_released_defaults_remain(release):
    released, today = json.loads((release / "defaults.json").read_text()), defaults()
    assert {name: today.get(name) for name in released} == released


@pytest.mark.parametrize("name", cases.PROGRAMS)
def test_released_programs_give_what_they_gave(name):
    expected, actual = dict(np.load(cases.V1 / f"results/{name}.npz")), cases.PROGRAMS[name]()
    assert actual.pop("facts", None) == expected.pop("facts", None)
    assert_close(actual, expected)


def test_released_passes_can_still_be_named():
    passes = json.loads((cases_v2.V2 / "passes.json").read_text())
    model = gc.load(cases.V1 / "wide.dsl")
    program = gc.compile(model, "cpu", disable=[name for name, optional in passes.items() if optional])
    assert_close(program.run(cases.FEEDS["wide"])["logits"], np.load(cases.V1 / "results/wide.npz")["logits.1"])
    assert passes.keys() - PASSES.keys() == {"sum-by-pieces"}  # the changelog has it


if __name__ == "__main__":
    for name, words in interface().items():
        print(name, *words)
