"""Converts a trace of ATen ops into graphc's IR.

PyTorch makes the trace before autograd and before any decomposition, so convolutions, norms, attention and recurrent
layers stay whole. An op that has no converter in the table is decomposed by PyTorch. One error lists all the
unsupported ops that a result needs.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves, tree_map_only

from graphc.frontend.builder import Builder
from graphc.ir import Value, Variable, boolean
from graphc.ops.assertion import asserting
from graphc.ops.gradient_marks import StopGradient
from graphc.passes.train.autodiff import distinct
from graphc.support.errors import GraphcError, UnknownSizeError, require
from graphc.torch import autocast, nodes
from graphc.torch.aliases import Buffer, Missing, Problem, Tensor, Unrecorded, UnsupportedError, drops_nothing
from graphc.torch.branches import ENTER, LEAVE, MARK, Taken
from graphc.torch.data_numbers import ASSERTIONS, SETTLED_ASSERTIONS, DataNumbers, Number, missing_among
from graphc.torch.derivatives import GRAD, TRACK, WITH_GRADIENT, emit_grad, emit_with_gradient
from graphc.torch.ops.complex_numbers import complex_converter
from graphc.torch.sizes import Symbols
from graphc.torch.table import TABLE, CallSite, Converter
from graphc.torch.tensors import dtype_of, fake_may_overlap_itself, share_memory, shared_array

HIGHER_ORDER = torch.ops.higher_order
# When these ops need no copy, they return the operand itself and not a view of it, so `no_grad` does not detach it.
IDLE_OPS = ("to", "type_as", "contiguous", "flatten", "resolve_conj", "resolve_neg")
DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
FILLS = ("fill_", "zero_", "masked_fill_")  # they write one value, so their target may overlap itself


class Conversion:
    """Emits the nodes of one PyTorch trace into a builder, and tracks its grad mode, branches and assertions."""

    def __init__(
        self, b: Builder, symbols: Symbols, problems: Sequence[Problem] = (), failures: Mapping[int, str] = {}
    ) -> None:
        """Start a conversion. `problems` are errors whether or not a result needs them.

        `failures` holds, by number, the error of each branch whose other side only raises that error.
        """
        self.b, self.symbols, self._failures = b, symbols, failures
        self.grad_enabled = True
        self.assertions: list[tuple[Value, str]] = []  # each one's condition and message
        self.taken = Taken(b)
        self.blamed: dict[Problem, list[Any]] = {}  # the outermost nodes at which each problem arose
        self._sides: list[Taken] = []  # the value of `taken` before each open side of a `torch.cond`
        self._node: Any = None
        self._problems = list(problems)  # these matter even if no result needs them
        self._unrecorded = Unrecorded()
        self._numbers = DataNumbers(b, symbols, self._problem)
        self._differentiates_itself = False  # as through `torch.autograd.grad`, also in inference

    def results(self, tensors: Sequence[Tensor]) -> list[Value]:
        """Return the final values of these tensors, or raise one error with all the unsupported ops that they need.

        A run that computes any of the values checks all of `assertions`.
        """
        values: list[Any] = [x.read() for x in tensors]
        if missing := Missing.among(values, *self._problems):
            raise UnsupportedError(missing.problems)
        values = [self._unrecorded.for_autograd(x) for x in values]
        for condition, message in self.assertions:
            values = [x if isinstance(x.node.op, Variable) else asserting(x, condition, message) for x in values]
        return values

    def run(self, module: GraphModule, arguments: Sequence[Any], has_origins: bool = True) -> Any:
        """Emit a graph on these arguments, and return its outputs, each as a `Tensor`, a `Number` or a constant.

        `arguments` holds one of those for each placeholder. Without `has_origins`, the new nodes keep the source line
        of the op that is being converted.
        """
        return map_arg(module.graph.output_node().args[0], self.values(module, arguments, has_origins).__getitem__)

    def values(self, module: GraphModule, arguments: Sequence[Any], has_origins: bool = True) -> dict[Any, Any]:
        """Emit a graph on these arguments, and return the `Tensor`, `Number` or constant for each of its nodes.

        `arguments` holds one of those for each placeholder. An unsupported op raises no error here: its result holds a
        `Missing`. Without `has_origins`, as for a decomposition, the new nodes keep the source line of the op that is
        being converted.
        """
        values: dict[Any, Any] = {}
        given = iter(arguments)
        if module.graph.find_nodes(op="call_function", target=GRAD):
            self._differentiates_itself, self._unrecorded.marks = True, False
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = x = next(given)
                self._numbers.tensors |= {node: x.tensor} if isinstance(x, Number) and x.tensor is not None else {}
            elif node.op == "get_attr":
                values[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.op != "output":
                if has_origins:
                    self.b.origin, self._node = nodes.origin_of(node), node
                    self.b.location = self.b.origin.location
                with self._recording(False) if _is_in_inference_mode(node) else contextlib.nullcontext():
                    values[node] = self._evaluate(node, args, kwargs)
        return values

    @contextlib.contextmanager
    def _recording(self, is_enabled: bool) -> Iterator[None]:
        outer, self.grad_enabled = self.grad_enabled, is_enabled
        try:
            yield
        finally:
            self.grad_enabled = outer

    def _attribute(self, found: Any) -> Any:
        """Return what a `get_attr` node stands for: a constant for a tensor, and any other attribute as it is.

        A tensor of a subclass, such as a fake one, becomes a missing value.
        """
        if not isinstance(found, torch.Tensor):
            return found
        if type(found) is not torch.Tensor:
            return self._missing("a tensor", "PyTorch's trace lost track of it")
        return Tensor(self.b.constant(shared_array(found), dtype_of(found.dtype.to_real())))

    def _problem(self, op: object, reason: str = "") -> Problem:
        """Return a problem with this op at the current source line, and blame the current node for it."""
        self.blamed.setdefault(problem := Problem(str(op), reason, self.b.origin), []).append(self._node)
        return problem

    def _missing(self, op: object, reason: str = "", operands: Any = ()) -> Tensor:
        """Return the missing result of an unsupported op. It also carries the problems of the operands."""
        return Tensor(Missing((*(missing_among(operands) or Missing(())).problems, self._problem(op, reason))))

    def _evaluate(self, node: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Emit one call of the trace, write its result in place if the op does so, and return what it gives.

        An op that cannot be converted raises no error, and gives a missing value. `UnknownSizeError` is passed on.
        """
        op, fake = node.target, node.meta.get("val")
        if isinstance(fake, (int, float, *nodes.NUMBERS)) and op is not operator.getitem:
            return self._numbers.of(node, args)
        if op is operator.getitem:
            return args[0] if isinstance(args[0], Tensor) else args[0][args[1]]  # all of an op's results may be missing
        if not isinstance(op, torch._ops.OpOverload):
            return self._control(op, args)
        ordered = nodes.in_order(op, args, kwargs)
        if op in (GRAD, TRACK, WITH_GRADIENT):
            return self._derivative(op, ordered)
        if fake is None and not op._schema.is_mutable:
            return self._effect(node, ordered)
        if _returns_its_operand(node, ordered):
            return ordered[0]
        try:
            _require_a_plain_write(node, ordered)
            result = self._call(node, ordered, (args, nodes.without_out(kwargs)))
        except UnknownSizeError:
            raise
        except GraphcError as error:
            result = self._missing(op, error.message, ordered)
        if isinstance(result, Tensor) and isinstance(result.value, Missing):
            return self._spread(node, ordered, result.value)
        if (index := nodes.functional_form(op).written) is not None:
            if self._sides and self.taken.is_earlier(ordered[index].bases()[-1].read()):
                self._problems.append(self._problem(op, "a side of torch.cond writes a tensor that it did not make"))
            ordered[index].write(result.read(), self._is_recorded, self._unrecorded)
            return ordered[index]
        return result

    def _spread(self, node: Any, args: list[Any], missing: Missing) -> Any:
        """Return the result of an op that cannot be converted, and mark each tensor that the op writes as missing.

        A result that is a view stays a view, so a later write through it makes its base missing too.
        """
        schema = node.target._schema.arguments
        targets = [x for x in tree_leaves([x for x, each in zip(args, schema, strict=True) if each.is_write]) if x]
        for x in targets:
            x.write(missing, True, self._unrecorded)
        fakes = nodes.in_order(node.target, *nodes.fake_arguments(node))
        pairs = list(zip(tree_leaves(args), tree_leaves(fakes), strict=False))

        def result(fake: Any) -> Tensor:
            base = next((x for x, operand in pairs if share_memory(fake, operand) and isinstance(x, Tensor)), None)
            return base.viewed(missing, lambda _: missing, False) if base else Tensor(missing)

        fake = node.meta.get("val")
        if len(targets) == 1 and nodes.functional_form(node.target).written is not None:
            return targets[0]
        return [result(each) for each in fake] if isinstance(fake, list | tuple) else result(fake)

    def _effect(self, node: Any, args: Sequence[Any]) -> None:
        """Handle an op that returns nothing and writes nothing.

        An assertion becomes a check in the run, unless it is the mark of a branch or of a side of `torch.cond`. Any
        other such op is unsupported, unless the trace has already settled what it asserts.
        """
        op, origin = node.target, self.b.origin
        if op._opname not in ASSERTIONS:
            self._problems += [] if op._opname in SETTLED_ASSERTIONS else [self._problem(op)]
            return
        asserted = args[0].read() if isinstance(args[0], Tensor) else self._numbers.asserted(node.args[0])
        if isinstance(asserted, Missing):
            self._problems += asserted.problems
        elif asserted is not None:  # else it is about sizes, and one of the trace's guards
            condition, message = asserted.reshape(()).astype(boolean), "".join(args[1:2])
            if message == ENTER:
                self._sides.append(self.taken)
                self.taken = self.taken.within(condition)
            elif message == LEAVE:
                self.taken = self._sides.pop()
            elif not message.startswith(MARK):
                self._assert(condition, ": ".join([f"an assertion failed at {origin}", *args[1:2]]))
            elif failure := self._failures.get(int(message.removeprefix(MARK))):
                self._assert(condition, failure)
            elif self._sides:
                self._problems.append(self._problem("an `if` on a tensor", "it lies inside a torch.cond"))
            else:
                self.taken = self.taken.within(condition)

    def _assert(self, condition: Value, message: str) -> None:
        self.assertions.append((self.taken.holding(condition), message))

    def _derivative(self, op: Any, args: Sequence[Any]) -> Any:
        """Emit one of the ops that stand for `torch.autograd.grad` and `autograd.Function`.

        Return a list of its results. `TRACK`, which only marks where autograd begins to follow a tensor, gives None. An
        op that cannot be emitted gives one missing tensor in place of the list.
        """
        if op is TRACK:
            if self._differentiates_itself and isinstance(x := args[0].read(), Value):
                args[0].value = distinct(x)
            return None
        values = tree_map_only(Tensor, Tensor.read, list(args))
        if missing := Missing.among(tree_leaves(values)):
            return Tensor(missing)
        if op is WITH_GRADIENT:
            values[2] = [self._as_operand(x) for x in values[2]]
        try:
            results = (emit_grad if op is GRAD else emit_with_gradient)(*values)
        except UnknownSizeError:
            raise
        except GraphcError as error:
            what = "torch.autograd.grad" if op is GRAD else "an autograd.Function"
            return self._missing(what, "; ".join([error.message, *error.notes]))
        return [Tensor(y if self._is_recorded else StopGradient()(y)) for y in results]

    def _as_operand(self, x: Value) -> Value:
        """Return `x` as a recorded op must read it: with no gradient past `no_grad`, or from a side not taken."""
        x = self._unrecorded.for_autograd(x)
        return self.taken.read(x) if self._differentiates else x

    def _control(self, op: Any, args: Sequence[Any]) -> Any:
        """Handle a call that is no ATen op. Only those that switch the grad mode or turn autocast off are supported.

        Any other gives a missing value, and makes `results` raise an error even if no result needs it.
        """
        if op is torch._C._set_grad_enabled:
            self.grad_enabled = args[0]
            return None
        if op is HIGHER_ORDER.wrap_with_set_grad_enabled:
            with self._recording(args[0]):
                return self.run(args[1], args[2:])
        if op is HIGHER_ORDER.wrap_with_autocast and not args[2]:
            return self.run(args[4], args[5:])
        if op is torch.amp._exit_autocast or (op is torch.amp._enter_autocast and not args[2]):
            return None
        self._problems.append(self._problem(getattr(op, "__name__", op)))
        return Tensor(Missing((self._problems[-1],)))

    @property
    def _differentiates(self) -> bool:
        return self.b.is_step or self._differentiates_itself

    @property
    def _is_recorded(self) -> bool:
        """Say whether autograd records the current op. Where nothing is differentiated, every op counts as recorded."""
        return self.grad_enabled or not self._differentiates

    def _call(self, node: Any, ordered: list[Any], as_given: Any) -> Any:
        """Emit an op's functional form with its converter, or else through PyTorch's decomposition of it.

        `ordered` holds the arguments in the schema's order, and `as_given` the `(args, kwargs)` of the call. If the op
        has neither a converter nor a decomposition, the result is a missing value.
        """
        name, fake = nodes.functional_form(node.target).name, node.meta.get("val")
        leaves = tree_leaves([fake, nodes.fake_arguments(node)])
        is_complex = any(isinstance(x, complex) or (isinstance(x, torch.Tensor) and x.is_complex()) for x in leaves)
        if converter := complex_converter(name) if is_complex else TABLE.get(name):
            result = self._convert(node, name, converter, ordered)
        elif module := nodes.decomposition(node):
            operands = [x for x in tree_leaves(as_given) if isinstance(x, Tensor | Number)]
            result = self.run(module, operands, has_origins=False)
        else:
            return self._missing(node.target, "graphc has it only for real numbers" * (name in TABLE), ordered)
        for y, each in zip(tree_leaves(result), tree_leaves(fake), strict=False):
            if isinstance(y, Tensor) and isinstance(y.value, Value):
                self.symbols.learn(each, y.value.shape)
        return result

    def _convert(self, node: Any, name: str, converter: Converter, args: list[Any]) -> Any:
        """Call an op's converter, and return its result as a tensor, or as a list of them where PyTorch has several.

        The conversion follows autocast and `no_grad`. Conditions that the converter puts on the data become assertions
        of the run, and arguments that the op changes, such as a norm's statistics, get their new values. A result that
        shares the first operand's memory becomes a view of it, and any other is cast to the type that PyTorch found.
        """
        fake = node.meta["val"]
        if missing := missing_among(args[: converter.arguments]):
            return Tensor(missing)
        values = [
            tree_map_only(
                Number,
                functools.partial(Number.value, symbols=self.symbols, is_a_size="int" in str(each.type).lower()),
                x,
            )
            for x, each in zip(args[: converter.arguments], node.target._schema.arguments, strict=False)
        ]
        takes_data = any(isinstance(x, Number) and x.tensor is not None for x in tree_leaves(args))
        values = tree_map_only(Tensor, Tensor.read, values)
        is_detached = not self._is_recorded or (name == "detach" and self._differentiates)
        results = tree_leaves(fake)
        fakes = nodes.in_order(node.target, *nodes.fake_arguments(node))
        call = CallSite(self.b, self.symbols, fakes, _as_computed(node.target, results[0], fakes), {}, [])
        is_autocast = autocast.casts_operands(node)

        def apply(values: list[Any]) -> list[Any]:
            """Run the converter on these operands, and return its results. A view calls this again after a write."""
            if not is_detached:
                values = tree_map_only(Value, self._as_operand, values)
            start = len(self.b.nodes)
            if is_autocast:
                values = tree_map_only(Value, lambda x: call.cast(x) if x.dtype.is_float else x, values)
            try:
                found = converter.function(call, *values)
            except TypeError:
                require(not takes_data, "graphc needs that number at compile time, and it is taken out of a tensor")
                raise
            ys = list(found) if isinstance(found, list | tuple) else [found]
            if self._differentiates_itself:  # a copy has a gradient of its own
                ys = [y if y is None else distinct(y) for y in ys]
            new = self.b.nodes[start:]
            return [self._unrecorded.detached(y, new) if is_detached and y is not None else y for y in ys]

        def view(index: int, base: Value) -> Value:
            y: Value = apply([base, *values[1:]])[index]
            return y

        # A trace keeps one fake for a constant and for its fresh copy.
        is_view, tensors = nodes.functional_form(node.target).written is None and name != "lift_fresh_copy", []
        for index, (y, result) in enumerate(zip(apply(values), results, strict=True)):
            require(y is None or _has_shape(y, result), f"graphc would give it another shape than {list(result.shape)}")
            if y is None:
                tensors.append(self._missing(node.target, f"graphc lacks its result {index}"))
            elif is_view and share_memory(result, fakes[0]):
                tensors.append(args[0].viewed(y, functools.partial(view, index), is_detached))
            else:
                cast = y.astype(dtype_of(result.dtype.to_real()))
                is_new = is_detached and cast is not y
                tensors.append(Tensor(self._unrecorded.detached(cast, [cast.node]) if is_new else cast))
        for condition, message in call.checks:
            self._assert(condition, f"{node.target} at {self.b.origin}: {message}")
        # A batch with no elements leaves a norm's statistics as they are.
        for index, new in () if statically_known_true(results[0].numel() == 0) else call.writes.items():
            require(not self._sides, "it writes its statistics inside a torch.cond")
            args[index].write(new, not self._differentiates, self._unrecorded)
        return tensors if isinstance(fake, list | tuple) else tensors[0]


def _is_in_inference_mode(node: Any) -> bool:
    """Say whether a node ran under `torch.inference_mode`. A trace has no node for that, but its tensors show it."""
    return any(isinstance(x, torch.Tensor) and x.is_inference() for x in tree_leaves(node.meta.get("val")))


def _returns_its_operand(node: Any, args: Sequence[Any]) -> bool:
    """Say whether eager PyTorch returns this call's first operand itself, as an idle `to` or dropout does."""
    name = node.target._opname
    if name.removesuffix("_") in DROPOUTS:
        return drops_nothing(*args[1:3])
    if name not in IDLE_OPS:
        return False
    result, operand = node.meta["val"], node.args[0].meta["val"]
    return share_memory(result, operand) and result.ndim == operand.ndim


def _as_computed(op: Any, result: Any, fakes: Sequence[Any]) -> Any:
    """Return the fake result in the type that the op computes in.

    `fakes` holds all of the op's arguments in the trace, of which only the tensors with axes count. The type differs
    from the result's only for a pointwise op in place: `half.add_(single)` is computed in float32, and rounded only
    when it is written.
    """
    if not (op._schema.is_mutable and torch.Tag.pointwise in op.tags and result.is_floating_point()):
        return result
    dtypes = (x.dtype for x in fakes if isinstance(x, torch.Tensor) and x.ndim)
    return result.to(functools.reduce(torch.promote_types, dtypes, result.dtype))


def _require_a_plain_write(node: Any, args: Sequence[Any]) -> None:
    """Raise an error for an op in place that does more than compute its functional form and copy the result."""
    op, fake = node.target, node.meta.get("val")
    require(op._opname not in ("set_", "resize_", "resize_as_"), "it gives a tensor other memory")
    if torch.Tag.inplace_view in op.tags and op._opname != "detach_":
        require(not isinstance(args[0], Buffer), "it changes the shape of a buffer")
    if (index := nodes.functional_form(op).written) is not None:
        require(isinstance(args[index], Tensor) and isinstance(fake, torch.Tensor), "it writes several tensors")
        require(op._opname in FILLS or not fake_may_overlap_itself(fake), "the elements that it writes overlap")


def _has_shape(y: Value, fake: torch.Tensor) -> bool:
    """Say whether `y` has the fake's rank, and its size on each axis where both sizes are numbers.

    For a complex fake, `y` must have one more axis, which holds the two parts.
    """
    numbers = ((a, b) for a, b in zip(y.shape, fake.shape, strict=False) if isinstance(a, int) and isinstance(b, int))
    return y.rank == fake.ndim + fake.is_complex() and all(a == b for a, b in numbers)
