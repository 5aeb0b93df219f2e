"""Defines the builder, an emitter that also declares inputs, variables with keys, and nested name scopes."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import linecache
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any, Self

import numpy as np

from graphc import limits
from graphc.frontend.first_values import Init, first_value
from graphc.ir import (
    Depend,
    Dim,
    Emitter,
    ForeignType,
    Guard,
    Input,
    Lazy,
    Node,
    Op,
    Origin,
    Shape,
    Sym,
    TensorType,
    Value,
    f32,
)
from graphc.ir.dims import as_dim, as_multiple, bind_dim, dim_names, for_user, may_equal
from graphc.ir.keys import CHECK, RANDOM, RESERVED, matches
from graphc.ir.types import size_sources
from graphc.ops.shapes import Broadcast, Reshape
from graphc.support.errors import GraphcError, Location, require

MASK = "mask of "  # the prefix of the names under which a builder counts random draws


class NotOneModelError(GraphcError):
    """A trace in another mode or at another size would not be the model that was loaded."""


def is_user_frame(frame: FrameType) -> bool:
    """Say whether a stack frame runs the user's code, and not that of graphc, NumPy or `contextlib`."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("graphc", "contextlib", "numpy")


def frame_location(frame: FrameType, instruction: int | None = None) -> Location:
    """Return the source line that a stack frame is at. With a bytecode offset in `instruction`, include the columns of
    that expression.
    """
    file, line, columns = frame.f_code.co_filename, frame.f_lineno, (0, 0)
    if instruction is not None:
        first, last, start, end = next(itertools.islice(frame.f_code.co_positions(), instruction // 2, None))
        line = first or line
        if start is not None and end is not None and linecache.getline(file, line).isascii():
            columns = start + 1, end + 1 if first == last else 0
    return Location(file, line, *columns, linecache.getline(file, line))


class Builder(Emitter):
    """A builder function gets a builder, to declare its inputs and variables. Each trace has a new builder.

    Its members for users are `input`, `param`, `state`, `assign`, `scope`, `dim` and `training`.

    Example:
        ```python
        def net(b: gc.Builder):
            x = b.input("x", gc.f32["N", 4])
            return gc.nn.linear(x * b.param("gain", gc.f32[4], init=1.0), 2)

        model = gc.load(net)
        ```
    """

    def __init__(
        self,
        training: bool = False,
        sizes: Mapping[str, int] | None = None,
        seed: int = 0,
        frozen: Sequence[str] = (),
        trainable: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.training = training  # dropout, batch norms and the user's own code act as in training
        self.is_step = training  # the trace will be differentiated. In eval mode it is, although `training` is false
        self.sizes = dict(sizes or {})
        self.seed = seed
        self.frozen = frozen
        self.trainable = trainable  # if given, all keys that match none of these are frozen too
        self.metadata: dict[str, str] = {}
        self.inputs: dict[str, Value] = {}
        self.input_types: dict[str, TensorType] = {}  # as declared, with their named dimensions
        self.declared: dict[str, Location | None] = {}
        self.numbered: dict[str, Location | None] = {}  # the scopes that got a number for lack of a name
        self.location: Location | None = None  # set by front ends that are not Python
        self.from_python = True
        self.given_dims: Collection[str] = ()  # the dimensions that the user sized, so a trace may bind them
        self.for_file = False  # the trace is for a portable file, where onnxruntime's own kernels and fusions count
        self.imports_onnx = False
        self.custom_ops: list[str] = []  # the custom-op libraries of the imported models
        self.layers_of_weights: dict[str, str] = {}  # the layer of each weight whose key an exporter made up
        self.ties: dict[str, str] = {}  # the key of the variable that each further name of a tied weight stands for
        self.folded_tables: set[str] = set()  # the keys of an ONNX file's tensors that are not trained
        self.undecided: dict[str, str] = {}  # the keys that an ONNX file leaves open to be parameters or not, and why
        self.found_dims: list[str] = []  # the named dimensions that depend on the data
        self.stand_ins: dict[str, Value] | None = None  # the inputs of a model that is being included
        self.given_counter: Value | None = None  # if the caller feeds the number that random draws derive from
        self.printed: dict[str, Value] = {}  # the tensors that each run prints, by the name of their output
        self._reuses = False
        self._path: list[str] = []
        self._counts: Counter[str] = Counter()

    def fork(self) -> Self:
        """Return a copy of the builder, to which nodes can be added without changing the original."""
        other = copy.copy(self)
        vars(other).update({name: x.copy() for name, x in vars(self).items() if isinstance(x, list | dict | set)})
        other.inputs = {name: Value(other, x.node) for name, x in self.inputs.items()}
        return other

    def current_origin(self) -> Origin:
        frame: FrameType | None = sys._getframe() if self.from_python and not self.location else None
        while frame and not is_user_frame(frame):
            frame = frame.f_back
        location = frame_location(frame) if frame else self.location
        return Origin(location, ".".join(self._path) or self.origin.scope)

    def add_node(self, op: Op, inputs: Sequence[Node]) -> Node:
        limits.check(len(self.nodes) + 1, limits.NODES, "nodes in the unrolled model")
        if not op.is_open and all(x.type.is_static for x in inputs):
            return super().add_node(op, inputs)
        op.check_arity(len(inputs))
        if isinstance(op, Broadcast):
            inputs = [self.conformed(Value(self, inputs[0]), op.shape).node]
        node = super().add_node(op, self._with_equal_axes(op, inputs))
        for guard in node.guards:
            self.guard(guard)
        return node

    def guard(self, guard: Guard) -> None:
        """Record a rule about sizes that each run's feeds must keep. An equality that `can_be_guarded` rejects is an
        error.
        """
        require(guard.relation != "==" or can_be_guarded(guard.left, guard.right), guard.reason)
        if guard not in self.guards and not guard.always_holds:
            self.guards.append(dataclasses.replace(guard, origin=self.current_origin()))

    def _with_equal_axes(self, op: Op, inputs: Sequence[Node]) -> list[Node]:
        """Return the operands, reshaped so that axes which the op needs equal all have the simplest of their sizes.

        Guards check that the sizes do agree, as where a U-Net joins an upsampled image to its skip connection.
        """
        types = [x.type for x in inputs]
        shapes = [list(type.shape) for type in types]
        for group in op.equal_axes(*types):
            dims = [shapes[index][axis] for index, axis in group]
            for index, axis in group:
                shapes[index][axis] = min(dims, key=lambda dim: (isinstance(dim, Sym), len(str(dim))))
        if all(type.shape == tuple(shape) for type, shape in zip(types, shapes, strict=True)):
            return list(inputs)
        reason = f"the operands of {op.name} do not fit together: {' and '.join(map(str, types))}"
        return [
            self.conformed(Value(self, x), tuple(shape), reason).node for x, shape in zip(inputs, shapes, strict=True)
        ]

    def conformed(self, x: Value, shape: Shape, reason: str = "") -> Value:
        """Return `x` with the sizes of `shape` on its last axes, and add guards that the old and new sizes are equal.

        An axis keeps its size if either size is 1, or if no guard can make the two equal: the caller must refuse such a
        mismatch. `reason` is the message of a guard that fails.
        """
        dims = list(x.node.type.shape)
        for back in range(1, min(len(dims), len(shape)) + 1):
            have, want = dims[-back], shape[-back]
            if have != want and 1 not in (have, want) and can_be_guarded(have, want):
                self.guard(Guard.equal(have, want, reason or f"{x.node.type} does not fit the shape {list(shape)}"))
                dims[-back] = want
        return x if tuple(dims) == x.node.type.shape else Value(self, super().add_node(Reshape(tuple(dims)), [x.node]))

    def key(self, name: str) -> str:
        """Return the full key of `name`, which is the names of the enclosing scopes and `name`, joined by dots."""
        require(isinstance(name, str) and name, f"a name must be a string that is not empty, not {name!r}")
        return ".".join([*self._path, name])

    @contextmanager
    def scope(self, name: str | int, reuse: bool = False) -> Iterator[None]:
        """Prefix the keys declared inside with `name` and a dot. With `reuse`, keys that exist keep their weights."""
        self.key(str(name))  # it refuses an invalid name
        with self.reusing(str(name)) if reuse else nullcontext():
            self._path.append(str(name))
            try:
                yield
            finally:
                self._path.pop()

    @contextmanager
    def reusing(self, name: str) -> Iterator[None]:
        """Let the variables that the block declares again share their earlier weights.

        The layers under the scope `name` are numbered from 0 again, so that they get the same keys. Dropout goes on
        counting, so that it draws new masks.
        """
        prefix = self.key(name) + "."
        self._counts = Counter({k: n for k, n in self._counts.items() if not k.startswith(prefix) or MASK in k})
        outer, self._reuses = self._reuses, True
        try:
            yield
        finally:
            self._reuses = outer

    @contextmanager
    def drawing_again(self) -> Iterator[None]:
        """Let the code after the block draw the same random numbers as the block did.

        On exit, the counts that number the draws and the unnamed layers go back to what they were on entry.
        """
        counts = self._counts.copy()
        yield
        self._counts = counts

    def next_name(self, kind: str) -> str:
        """Return the next numbered name for a layer of this kind: `kind_0`, `kind_1` and so on. Each scope counts on
        its own.
        """
        self._counts[self.key(kind)] += 1
        return f"{kind}_{self._counts[self.key(kind)] - 1}"

    @contextmanager
    def layer(self, name: str | None, kind: str) -> Iterator[None]:
        """Open the scope of a layer. A layer without a `name` is named by its kind and a number, such as `linear_0`."""
        if name is None:
            name = self.next_name(kind)
            self.numbered[self.key(name)] = self.current_origin().location
        with self.scope(name):
            yield

    def dim(self, name: str) -> Dim:
        """Return a named dimension, or its size where this trace is for one size."""
        dim = bind_dim(as_dim(name), self.sizes)
        return for_user(dim) if self.in_user_code else dim

    def _declare(self, key: str, type: object) -> TensorType:
        """Claim a key for an input or a variable, and return its type with this trace's sizes bound.

        A key that is reserved or already declared is an error.
        """
        if not isinstance(type, TensorType):
            raise GraphcError(f"the type of '{key}' must be a tensor type such as f32[4], not {type!r}")
        require(not key.startswith(RESERVED), f"keys that start with '{RESERVED}' are reserved")
        if key in self.declared:
            first = self.declared[key]
            notes = ["\n".join(["first declared here", *first.excerpt()])] if first else []
            notes.append("give each its own name; to share weights, write `as &name`, or b.scope(name, reuse=True)")
            raise GraphcError(f"'{key}' is declared twice", notes=notes)
        self.declared[key] = self.current_origin().location
        return type.bind(self.sizes)

    def input(self, name: str, type: TensorType, default: Init | Lazy | None = None) -> Value:
        """Declare an input of the model. One with a `default` may be left out of the feeds.

        Unlike a variable's key, its name gets no prefix from the enclosing scopes.
        """
        if self.stand_ins is not None:
            if name in self.stand_ins:
                return self.stand_ins.pop(name)
            require(default is not None, f"the applied model needs its input '{name}'")
        self.key(name)  # it refuses an invalid name
        bound = self._declare(name, type)
        self.input_types[name] = type if isinstance(type, ForeignType) else type.with_shape(map(as_dim, type.shape))
        for size in set(dim_names(type.shape)) - size_sources(self.input_types).keys():
            raise GraphcError(f"the input '{name}' is {type}, and no input so far has {size} as the length of an axis")
        if default is not None:
            self.weights[name] = default if isinstance(default, Lazy) else first_value(default, name, bound, self.seed)
        self.inputs[name] = self.emit(Input(bound, name, default is not None))
        return self.inputs[name]

    def param(self, name: str, type: TensorType, init: Init | Lazy = 0.0) -> Value:
        """Declare a variable that training updates."""
        require(getattr(type, "dtype", f32).is_float, f"a param must hold floats, but '{name}' is {type}")
        return self._variable(self.key(name), type, init, trainable=True)

    def state(self, name: str, type: TensorType, init: Init | Lazy = 0.0) -> Value:
        """Declare a variable that only `assign` changes."""
        return self._variable(self.key(name), type, init, trainable=False)

    def _variable(self, key: str, type: TensorType, init: Init | Lazy, trainable: bool) -> Value:
        """Declare a variable with its first value. In a scope that reuses weights, return the existing variable of that
        key.
        """
        if self._reuses and key in self.latest:
            first_use = self.latest[key].type
            require(type.bind(self.sizes) == first_use, f"'{key}' is {first_use}, but here it would be {type}")
            return Value(self, self.latest[key])
        bound = self._declare(key, type)
        require(not isinstance(init, Value), f"the first value of '{key}' must be known at compile time")
        first = init if isinstance(init, Lazy) else first_value(init, key, bound, self.seed)
        return self.variable(key, first, trainable and not self.is_frozen(key))

    @contextmanager
    def as_in_inference(self) -> Iterator[None]:
        """Emit the block as for inference, and freeze the parameters that it declares."""
        outer = self.training, self.is_step, self.trainable
        self.training, self.is_step, self.trainable = False, False, ()
        try:
            yield
        finally:
            self.training, self.is_step, self.trainable = outer

    def is_frozen(self, key: str) -> bool:
        """Say whether training leaves this variable alone, because `frozen` matches its key or `trainable` omits it.

        Both hold patterns of keys. If `trainable` is None, it omits nothing.
        """
        return matches(key, self.frozen) or (self.trainable is not None and not matches(key, self.trainable))

    def random_counter(self) -> Value:
        """Return the counter from which all of a step's random numbers derive. It goes up by one each step."""
        if self.given_counter is not None:
            return self.given_counter
        if RANDOM not in self.latest:
            start = np.array(np.random.default_rng(self.seed).integers(2**30))
            counter = self.variable(RANDOM, Lazy.of(start))
            self.assign(counter, counter + 1)
        return Value(self, self.latest[RANDOM])


def can_be_guarded(a: Dim, b: Dim) -> bool:
    """Say whether a guard may require that these two sizes are equal.

    Sizes that can never be equal do not qualify. Nor does a rule such as `N == 3`, which is a mistake in the model
    unless the user gave that size.
    """
    pins_a_name = any(as_multiple(one) and isinstance(other, int) for one, other in ((a, b), (b, a)))
    return may_equal(a, b) and not pins_a_name


def named_outputs(b: Builder, result: Any) -> dict[str, Value]:
    """Return what a model function returned as tensors by name.

    A bare tensor is named `output`, and those of a tuple or a list `output0`, `output1` and so on. A mapping keeps its
    names, and anything else is an error.
    """
    if isinstance(result, Value):
        result = {"output": result}
    elif isinstance(result, tuple | list):
        result = {f"output{index}": value for index, value in enumerate(result)}
    require(isinstance(result, Mapping) and result, "a model function must return a tensor, or a dict of them by name")
    for name, value in result.items():
        require(isinstance(name, str) and name, f"an output's name must be a string, not {name!r}")
        require(not name.startswith(CHECK), f"outputs that start with '{CHECK}' are reserved")
        require(isinstance(value, Value), f"the output '{name}' must be a tensor, not {value!r:.60}")
    return {name: b.lift(value) for name, value in result.items()}


def builder_of(x: Value) -> Builder:
    """Return the builder of the trace that `x` belongs to."""
    assert isinstance(x.emitter, Builder)
    return x.emitter


def depend(x: Value, *after: Any) -> Value:
    """Return `x`, in a form whose users run only after whatever computes the values `after`."""
    for value in (x, *after):
        require(isinstance(value, Value), f"only tensors can be ordered, not {value!r}")
    return Depend()(x, *after)
