"""Names the keys that graphc reserves for its own variables and outputs, and matches keys against users' patterns."""

import heapq
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from fnmatch import fnmatchcase

from graphc.support.errors import GraphcError, did_you_mean, listing

RESERVED = "graphc."  # the prefix of graphc's own state, such as an optimizer's
RANDOM = RESERVED + "random"  # the counter behind dropout masks
# The state of dynamic loss scaling. The clean steps are those since the scale last moved.
SCALING = LOSS_SCALE, CLEAN_STEPS, SKIPPED_STEPS = tuple(
    RESERVED + name for name in ("loss_scale", "clean_steps", "skipped_steps")
)
# The sum of each parameter's gradients since the last update, and the number of runs in it.
ACCUMULATED, PENDING = RESERVED + "accumulated.", RESERVED + "pending"
AVERAGE, HAS_AVERAGES = RESERVED + "ema.", RESERVED + "has_ema"  # each parameter's moving average; 1 after an update
PRINT = RESERVED + "print."  # the prefix of the outputs that a run prints
CHECK = RESERVED + "check."  # the prefix of the outputs that hold indices for the runtime to check


class TiedPattern(str):
    """This pattern also matches the keys in `tied`: the weights that its text matches under another of their names."""

    tied: frozenset[str] = frozenset()


def with_ties(patterns: Iterable[str], ties: Mapping[str, str]) -> tuple[str, ...]:
    """Return the patterns as `TiedPattern`s, so that a pattern for any name of a tied weight matches its key.

    `ties` maps each further name of a weight to the weight's key.
    """
    found = []
    for text in patterns:
        found.append(pattern := TiedPattern(text))
        pattern.tied = frozenset(key for name, key in ties.items() if matches(name, [text]))
    return tuple(found)


def matches(key: str, patterns: Iterable[str]) -> bool:
    """Say whether any pattern equals the key, matches it as a shell pattern, or names a scope that holds it.

    An imported tensor's copies, `key#2` and so on, match whatever `key` matches. A `TiedPattern` also matches its tied
    keys.
    """
    names = {key, key.partition("#")[0]}
    return any(_matches(name, pattern) for pattern in patterns for name in names)


def _matches(name: str, pattern: str) -> bool:
    is_tied = isinstance(pattern, TiedPattern) and name in pattern.tied
    return is_tied or name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")


def check_patterns(what: str, patterns: Iterable[str], keys: list[str]) -> None:
    """Raise a GraphcError if a pattern matches no key, since such a typo would silently have no effect.

    `what` says in the message which option the patterns belong to.
    """
    for pattern in patterns:
        if not any(matches(key, [pattern]) for key in keys):
            notes = did_you_mean(pattern, keys) if "*" not in pattern else []
            if keys and not notes:
                notes = [f"the nearest keys are {listing(_nearest(pattern, keys))}"]
            raise GraphcError(f"the {what} pattern '{pattern}' matches no key", notes=notes)


def _nearest(pattern: str, keys: list[str]) -> list[str]:
    """Return the three keys that are most like the pattern, which is compared with every dotted part of each key."""
    text = pattern.strip("*.")

    def likeness(key: str) -> float:
        names, length = key.split("."), text.count(".") + 1
        return max(SequenceMatcher(None, text, ".".join(names[i : i + length])).ratio() for i in range(len(names)))

    return heapq.nlargest(3, keys, likeness)
