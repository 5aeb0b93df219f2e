"""`graphc cache` shows or clears the cache of compiled programs and kernels."""

from __future__ import annotations

import json
import os
import shutil
from typing import Annotated, Literal

from typer import Argument

from graphc.cli import flags, output
from graphc.cli.output import say, say_lines
from graphc.runtime import cache as user_cache
from graphc.support.errors import require
from graphc.support.units import format_bytes


def cache(
    action: Annotated[Literal["show", "clear"], Argument(help="Show what it holds, or remove all of it.")] = "show",
    as_json: flags.Json = False,
) -> None:
    """Show or clear the cache of compiled programs and kernels.

    GRAPHC_CACHE sets its limit, as in GRAPHC_CACHE=200MiB, and GRAPHC_CACHE=off turns it off.

    Example: graphc cache show
    """
    folder, limit = user_cache.root(), user_cache.limit_bytes()
    if action == "clear":
        for entry in (entry for kind in user_cache.KINDS for entry in user_cache.entries(kind)):
            require(user_cache.remove(entry) or not os.path.exists(entry.path), f"cannot remove {entry.path}")
        shutil.rmtree(folder / user_cache.ZIG, ignore_errors=True)
    sizes = {kind: sum(entry.size for entry in user_cache.entries(kind)) for kind in user_cache.KINDS}
    if as_json:
        held = {f"{kind}_bytes": size for kind, size in sizes.items()}
        say_lines(json.dumps({"folder": str(folder), "limit_bytes": limit, **held}, indent=2))
        return
    say(f"{'cleared ' if action == 'clear' else ''}{folder}")
    rows = [(kind, format_bytes(size)) for kind, size in (*sizes.items(), ("total", sum(sizes.values())))]
    output.table([(name, text.rjust(11)) for name, text in (*rows, ("limit", format_bytes(limit) if limit else "off"))])
