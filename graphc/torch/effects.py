"""Calls a module inside a trace, and refuses any effect of that call that would reach the next call.

A trace runs `forward`'s Python once and keeps only its tensor ops, so it cannot hold state in Python. If the call
changes a Python value, a second call is traced, and `second_call.py` compares the formulas of the two.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphc.frontend.outside_calls import Generators
from graphc.frontend.python_state import PythonState, is_a
from graphc.ir.keys import matches
from graphc.support.errors import GraphcError, listing, require
from graphc.torch.aliases import Problem, UnsupportedError
from graphc.torch.branches import Choices
from graphc.torch.derivatives import tracing_backwards
from graphc.torch.gradients import own_gradients
from graphc.torch.hooks import hooked_gradients
from graphc.torch.inputs import Inputs, Tensors, named_tensors, with_tensors
from graphc.torch.modes import Mode, set_mode
from graphc.torch.outside_values import not_held, refusing_outside_values
from graphc.torch.private import python_state, state_of
from graphc.torch.second_call import Formulas
from graphc.torch.watching import Watching, version_of


@dataclass
class Findings:
    """Holds what one traced call of the module showed beside its graph."""

    outputs: Tensors
    lost_gradients: list[Problem]  # why it cannot be trained
    requires_grad: set[str]  # the keys of parameters
    read: set[str]  # the paths of the weights and other tensors that it computed with
    replaced: set[str]  # the paths of the tensors in whose place it put others
    may_keep_state: bool  # it changed Python's values, so only a second call can tell


class _Call(NamedTuple):
    """Records one of the calls that `call_twice` compares, with Python's state before and after it."""

    results: list[int]  # the formulas of its outputs, and of the weights afterwards
    kept: dict[str, int]  # the formulas of the other tensors that it left, by path
    before: PythonState
    after: PythonState


class Caller:
    """Calls one private copy of the module inside a trace. `assumed` holds the patterns of `assume_constant`."""

    def __init__(
        self, module: torch.nn.Module, arguments: Mapping[str, Any], inputs: Inputs, generators: Generators,
        assumed: Sequence[str], choices: Choices,
    ) -> None:  # fmt: skip
        self.module, self._example, self._inputs = module, arguments, inputs
        self._generators, self._assumed, self._choices = generators, assumed, choices
        self._tags = {key: dict(vars(x)) for key, x in state_of(module).items()}  # attributes that users gave weights
        self._originals = state_of(module)
        self._weights: Tensors = {}
        self._builtin: set[str] = set()  # the attributes that PyTorch gives its stand-ins

    def call_once(self, tensors: Sequence[torch.Tensor], mode: Mode) -> Findings:
        """Call the module on these inputs in this mode, and return its outputs and what else the call showed."""
        arguments, weights = self._arguments(tensors), self._adopt_weights()
        set_mode(self.module, mode.training, Watching(weights.values()))
        learning = {key for key, x in weights.items() if x.requires_grad}
        before, watching = self._state(arguments), Watching(weights.values())
        old = {path: (x, version_of(x)) for path, x in _tensors_of(before).items()}
        outputs = self._call(arguments, tensors, before, watching, mode.is_step)
        after = self._state(arguments)
        read = {path for path, (x, _) in old.items() if id(x) in watching.read}
        own = {id(x) for x in (*weights.values(), *tensors)}
        self._refuse_held_tensors([path for path in old if path in read and id(old[path][0]) not in own], arguments)
        # A tensor that is replaced before it is read is no state, as where a layer keeps its last attention weights.
        replaced = {path for path, (x, _) in old.items() if after.values.get(path) is not x}
        written = [path for path, (x, version) in old.items() if version_of(x) != version and id(x) not in own]
        changed = self._not_assumed([*before.changes(after), *(replaced & read), *written, *_iterators_of(before)])
        learning |= {key for key, x in weights.items() if x.requires_grad}
        lost = [*watching.lost_gradients, *own_gradients(outputs.values()), *hooked_gradients(outputs.values())]
        return Findings(outputs, lost, learning, read, replaced, bool(changed))

    def call_twice(self, tensors: Sequence[torch.Tensor], mode: Mode) -> None:
        """Raise an error unless a second call computes as the first does, and changes no Python value.

        After the calls of a step, inference too must compute what it would have without them.
        """
        arguments, weights = self._arguments(tensors), self._adopt_weights().values()
        formulas, own = Formulas(weights), {id(x) for x in weights}
        used = list(tensors)  # the inputs of all calls so far

        def call(in_training: bool | None = None) -> _Call:
            inputs = [x.clone() for x in tensors]
            _refill(arguments, {id(old): new for old, new in zip(used, itertools.cycle(inputs))})
            used.extend(inputs)
            formulas.begin_call(inputs, mode.is_step)
            if in_training is not None:
                set_mode(self.module, in_training, formulas)
            before = self._state(arguments)
            outputs = self._call(arguments, inputs, before, formulas, mode.is_step)
            after = self._state(arguments)
            kept = {path: formulas.of(x).number for path, x in _tensors_of(after).items() if id(x) not in own}
            before.restore(lambda path: not self._not_assumed([path]))
            return _Call([formulas.of(x).number for x in (*outputs.values(), *weights)], kept, before, after)

        start, first = self._state(arguments), call(mode.training)
        replaced = [path for path, x in _tensors_of(first.before).items() if first.after.values.get(path) is not x]
        suspects = self._not_assumed(first.before.changes(first.after) or replaced or _iterators_of(start))
        try:
            second = call()
        except GraphcError:
            raise
        except Exception as error:  # as where the first call took an item out of a list
            raise _state_error(suspects) from error
        moving = [path for path, number in first.kept.items() if number != second.kept.get(path)]
        if paths := self._not_assumed([*second.before.changes(second.after), *moving]):
            raise _state_error(paths)
        if suspects and first.results != second.results:
            raise _state_error(suspects)
        if suspects and mode.is_step:
            after_training = call(False)
            start.restore(lambda path: True)
            if call(False).results != after_training.results:
                raise _state_error(suspects)

    def _adopt_weights(self) -> Tensors:
        """Return the trace's stand-ins for the weights, after giving them the attributes that users gave the weights.

        The stand-ins also replace the weights wherever else the module refers to them.
        """
        self._weights = state_of(self.module)
        for key, x in self._weights.items():
            self._builtin |= vars(x).keys() - self._tags[key].keys()
            vars(x).update(self._tags[key] | vars(x))
        # A weight may also be held elsewhere, as a cache holds tensors that are buffers too.
        stand_ins = {id(x): self._weights[key] for key, x in self._originals.items()}
        python_state(self.module, {}).replace(stand_ins)
        return self._weights

    def _state(self, arguments: Mapping[str, Any]) -> PythonState:
        """Return the Python values that a call can reach, including the attributes that users gave the weights."""
        attributes = ((key, name, each) for key, x in self._weights.items() for name, each in vars(x).items())
        tags = {f"{key}.{name}": x for key, name, x in attributes if name not in self._builtin and name[0] != "_"}
        return python_state(self.module, arguments, tags)

    def _arguments(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        """Return the example's arguments, with these tensors as their inputs."""
        given = dict(zip(self._inputs.types, tensors, strict=True))
        return dict(with_tensors("", self._example, lambda name, _: given[name]))

    def _not_assumed(self, paths: Sequence[str]) -> list[str]:
        return [path for path in dict.fromkeys(paths) if not matches(path.replace("()", ""), self._assumed)]

    def _call(
        self, arguments: dict[str, Any], tensors: Sequence[torch.Tensor], state: PythonState, watching: Watching,
        is_step: bool,
    ) -> Tensors:  # fmt: skip
        """Run `forward` on `arguments` under `watching`, and return its output tensors by name.

        `tensors` are the inputs among the arguments, and `state` holds Python's values before the call. With
        `is_step`, the `backward` of each `autograd.Function` is traced too. It refuses a call that uses Python's
        random numbers or the time, or that writes to an input.
        """
        buffers = [(each, k, x) for each in self.module.modules() for k, x in each.named_buffers(recurse=False)]
        versions = [version_of(x) for x in tensors]

        def has_effects(call: Callable[[], Any]) -> bool:
            branches = len(self._choices.taken)
            return watching.writes_earlier_tensors(call) or len(self._choices.taken) > branches

        with (
            refusing_outside_values(state, self._generators, self._assumed),
            self._choices.deciding(),
            tracing_backwards(has_effects, watching.lost_gradients) if is_step else contextlib.nullcontext(),
            watching,
        ):
            result = self._inputs.call(self.module, arguments)
        has_names = isinstance(result, Mapping) or hasattr(result, "_fields")
        outputs = named_tensors("" if has_names else "output", result)
        require(outputs, f"forward must return tensors, alone or in a list or a mapping, not {type(result).__name__}")
        with watching:
            watching.note_use(outputs.values())
            outputs = _with_buffers_written(buffers, outputs)
        watching.finish()
        if watching.lost_in_inference:
            raise UnsupportedError(watching.lost_in_inference)
        for name, x, version in zip(self._inputs.types, tensors, versions, strict=True):
            # A first layer such as `nn.ReLU(inplace=True)` leaves nothing that a later call could tell.
            if version_of(x) != watching.settled.get(id(x), version) and not matches(name, self._assumed):
                advice = "a run never changes its feeds: write to a clone of it, and return that if the caller needs it"
                raise not_held(f"writes to its input '{name}'", name, advice)
        return outputs

    def _refuse_held_tensors(self, paths: Sequence[str], arguments: Mapping[str, Any]) -> None:
        """Raise an error if one of these tensors lies inside an argument that is no list or mapping.

        Such a tensor does not become an input, so it would never change. A path that matches `assume_constant` is let
        through.
        """
        for path in self._not_assumed(paths):
            root = path.partition(".")[0]
            if (name := root.removesuffix("()")) in arguments and (root != name or not hasattr(self.module, name)):
                advice = "only tensors that are passed alone, in lists or in mappings become inputs"
                raise not_held(f"reads the tensor '{path.replace('()', '')}' out of an object", name, advice)


def _tensors_of(state: PythonState) -> Tensors:
    return {path: x for path, x in state.values.items() if is_a(x, torch.Tensor)}


def _iterators_of(state: PythonState) -> list[str]:
    """Return the paths of the iterators in a state, except files. An iterator's progress does not show from outside."""
    return [path for path, x in state.values.items() if is_a(x, Iterator) and not is_a(x, io.IOBase)]


def _state_error(paths: Sequence[str]) -> GraphcError:
    """Return the error for state that is kept at these paths. An item of a list is named after the list."""
    names = list(dict.fromkeys(re.sub(r"\(\)|(\.\d+)+$", "", path) for path in paths))
    advice = "keep state in a buffer, with register_buffer, or take it as an input and return its next value"
    return not_held(f"keeps state from call to call in {listing(names, 5)}", "', '".join(names[:5]), advice)


def _refill(value: Any, inputs: Mapping[int, torch.Tensor]) -> Any:
    """Put the next call's tensors into a nested value, and return it.

    `inputs` maps the `id` of each old tensor to its replacement. Plain lists and dicts are changed in place, and tuples
    are built anew.
    """
    if type(value) in (dict, list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _refill(value[key], inputs)
    elif isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_fields")):
        return tuple.__new__(type(value), [_refill(x, inputs) for x in value])
    return inputs.get(id(value), value)


def _with_buffers_written(buffers: Sequence[tuple[Any, str, torch.Tensor]], outputs: Tensors) -> Tensors:
    """Turn each `self.buffer = new`, which `torch.export` would drop, into a write in place, and return the outputs.

    `buffers` holds each buffer's module, name and tensor from before the call. The outputs and the new values are
    copied before the writes, since they may be views of an old value. A new value of another shape or type raises an
    error.
    """
    writes = []
    for module, name, old in buffers:
        if (new := getattr(module, name)) is not old:
            fits = isinstance(new, torch.Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype)
            require(fits, f"forward gives the buffer '{name}' another shape or type")
            setattr(module, name, old)
            writes.append((old, new.detach().clone()))
    outputs = {name: y.clone() if writes else y for name, y in outputs.items()}
    for old, new in writes:
        old.copy_(new)
    return outputs
