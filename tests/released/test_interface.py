"""What a released graphc offered is still there. `python -m tests.released.test_interface` prints today's list."""

import inspect
from pathlib import Path

import typer

import graphc as gc
from graphc.cli.main import app


def parameters(function):
    """The names that may be given by position, then `*`, then the others."""
    every = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    words = {p.name: p.name if p.default is p.empty else f"{p.name}=" for p in every}
    by_name = [p.name for p in every if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    return [*(word for name, word in words.items() if name not in by_name), "*", *(words[name] for name in by_name)]


def interface():
    things = {name: getattr(gc, name) for name in gc.__all__}
    for owner, thing in list(things.items()):
        if inspect.isclass(thing) or inspect.ismodule(thing):
            names = getattr(thing, "__all__", None) or [*dir(thing), *getattr(thing, "__dataclass_fields__", ())]
            things |= {f"{owner}.{name}": getattr(thing, name, None) for name in names if not name.startswith("_")}
    found = {}
    for name, thing in sorted(things.items()):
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


def test_released_names_and_arguments_remain():
    today = interface()
    for name, *words in map(str.split, (Path(__file__).parent / "interface.txt").read_text().splitlines()):
        now, places = today[name], words.index("*")
        assert [word.rstrip("=") for word in now[:places]] == [word.rstrip("=") for word in words[:places]], name
        assert all(word in now or f"{word}=" in now for word in words), name
        assert all(word in words or word.endswith("=") for word in now), f"{name} has a new required argument"


if __name__ == "__main__":
    for name, words in interface().items():
        print(name, *words)
