"""The keys of variables."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from graphc.errors import GraphcError, did_you_mean

RESERVED = "graphc."  # the prefix of graphc's own state, such as an optimizer's
RANDOM = RESERVED + "random"  # the counter behind dropout masks
# The state of dynamic loss scaling. The clean steps are those since the scale last moved.
SCALING = LOSS_SCALE, CLEAN_STEPS, SKIPPED_STEPS = tuple(
    RESERVED + name for name in ("loss_scale", "clean_steps", "skipped_steps")
)
CHECK = RESERVED + "check."  # the prefix of the outputs that hold indices for the runtime to check


def matches(key: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern is the key, matches it as a shell pattern, or names a scope that holds it.

    An imported tensor's copies, `key#2` and so on, match whatever `key` matches.
    """
    names = {key, key.partition("#")[0]}
    return any(n == p or fnmatchcase(n, p) or fnmatchcase(n, p + ".*") for p in patterns for n in names)


def check_patterns(what: str, patterns: Iterable[str], keys: list[str]) -> None:
    """A pattern that matches nothing is a typo, and would silently have no effect."""
    for pattern in patterns:
        if not any(matches(key, [pattern]) for key in keys):
            raise GraphcError(f"the {what} pattern '{pattern}' matches no key", notes=did_you_mean(pattern, keys))
