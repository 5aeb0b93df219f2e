"""Runs a parsed model at compile time. Each operation on tensors becomes nodes in the builder."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lark import Token

from graphc import limits
from graphc.frontend import nn
from graphc.frontend.builder import Builder, depend
from graphc.frontend.language import values
from graphc.frontend.language.modules import Definition, Module
from graphc.frontend.language.parser import SourceFile
from graphc.frontend.language.values import show
from graphc.frontend.language.work import Facts, Work
from graphc.frontend.library import registry
from graphc.ir import DType, Sym, TensorType, Value
from graphc.ir.dims import named
from graphc.ir.keys import PRINT
from graphc.support.errors import GraphcError, Location, did_you_mean, printable, require, unknown


@dataclass(frozen=True)
class _Written:
    """This is what the name of a param or a state is bound to, so that reading the name gives its latest value."""

    key: str


class _Return(Exception):
    """A `return` statement raises this to carry its value out of the enclosing blocks."""

    def __init__(self, value: Any, place: Location) -> None:
        self.value, self.place = value, place


class Elaborator:
    """The elaborator interprets a model's syntax tree. Each grammar rule has a method of its name, after an
    underscore.
    """

    def __init__(self, b: Builder, said: set[str]) -> None:
        """Prepare to emit into `b`. `said` holds the lines that earlier traces have printed, so that none
        prints twice.
        """
        self.b, self.said = b, said
        self.globals: dict[Module, dict[str, Any]] = {}
        self.module: Module
        self.names: ChainMap[str, Any] = ChainMap()
        self.depth = 0
        self.work = Work(lambda: len(b.nodes))
        self.changing: set[str] = set()  # the names that may differ in the next turn of a loop that is running
        self._known_facts: dict[int, Facts] = {}

    def model(self, model: Definition, settings: Mapping[str, Any]) -> dict[str, Value]:
        """Run a model's body with these `settings` for its parameters, and return its outputs by name.

        A parameter without a setting takes its default, and one without a default either is a named dimension.
        """
        _, _, inputs, outputs, body = model.tree.children
        try:
            self._enter(model.module)
            for name, default in model.parameters:
                with self._at(name):
                    usual = self.run(default) if default else self.b.dim(str(name))
                given = settings.get(name, usual)
                if isinstance(usual, int | float) and isinstance(given, str):  # any text would count as true
                    wanted = "true or false" if isinstance(usual, bool) else "a number"
                    raise GraphcError(
                        f"the option '{name}' takes {wanted}, not {show(given)}", self.module.file.span(name)
                    )
                self.names[name] = tuple(given) if isinstance(given, list) else given
            for name, annotation, default in (each.children for each in inputs.children):
                with self._at(name):
                    self.names[name] = self._input(str(name), annotation, default)
            self.run(body)
        except _Return as returned:
            return self._outputs(outputs.children, returned)
        finally:
            self.b.location = None
        raise GraphcError(f"the model {model.name} ends without a return", model.place)

    def _input(self, name: str, annotation: Any, default: Any) -> Value:
        # The builder wants the named dimensions, also in a trace for one size.
        bound = self.names
        self.names = bound.new_child({dim: named(dim) for dim in self.b.sizes if bound.get(dim) == self.b.sizes[dim]})
        type, self.names = self.run(annotation), bound
        return self.b.input(name, type, self.run(default) if default else None)

    def _outputs(self, declared: list[Any], returned: _Return) -> dict[str, Value]:
        """Check the returned values against the model's declared outputs, and return them by name."""
        results = returned.value if isinstance(returned.value, tuple) else (returned.value,)
        if len(results) != len(declared):
            raise GraphcError(
                f"the model names {len(declared)} output(s), but this returns {len(results)}", returned.place
            )
        outputs: dict[str, Value] = {}
        for (name, annotation), result in zip((each.children for each in declared), results, strict=True):
            if not isinstance(result, Value):
                raise GraphcError(f"the output '{name}' must be a tensor, not {show(result)}", returned.place)
            with self._at(name):
                require(name not in outputs, f"the output '{name}' is named twice")
                wanted = self.run(annotation) if annotation else result.type
                result = self.b.conformed(result, wanted.shape)
                require(wanted == result.type, f"the output '{name}' is declared {wanted}, but it is {result.type}")
            outputs[str(name)] = result
        return outputs

    def _enter(self, module: Module) -> None:
        """Switch to a fresh local scope in `module`. The first time, run the module's top-level statements."""
        if module not in self.globals:
            own = self.globals[module] = {}
            for item in module.setup:
                if isinstance(item, Module):
                    self._enter(item)
                    own |= self.globals[item]
                else:
                    self.module, self.names = module, ChainMap(own, self._predefined())
                    with self._at(item):
                        self.run(item)
        self.module, self.names = module, ChainMap({}, self.globals[module], self._predefined())

    def _predefined(self) -> dict[str, Any]:
        return values.CONSTANTS | {"training": self.b.training}

    @contextmanager
    def _at(self, first: Any, last: Any = None) -> Iterator[Location]:
        """Attribute the block's nodes and errors to the source text from `first` to `last`, and yield that location."""
        place = self.module.file.span(first, last)
        outer, self.b.location = self.b.location, place
        try:
            yield place
        except GraphcError as error:
            raise error.at(place) from None
        except RecursionError:  # calls and expressions, each within its own limit, can add up to this
            raise GraphcError("the model is nested too deeply", place) from None
        finally:
            self.b.location = outer

    def run(self, tree: Any) -> Any:
        """Run a statement or evaluate an expression, and return its value."""
        return self._counted(getattr(self, "_" + tree.data.rstrip("_"))(tree, *tree.children))

    def _counted(self, result: Any) -> Any:
        """Count the work of computing `result`, which grows with the length of a list or a string, and return
        `result`.
        """
        items = len(result) if isinstance(result, str) else 0
        if isinstance(result, tuple):
            items = values.count_items(result)
        self.work.operate(1 + items // 4)
        return result

    def _facts(self, tree: Any) -> Facts:
        if id(tree) not in self._known_facts:
            self._known_facts[id(tree)] = Facts(tree)
        return self._known_facts[id(tree)]

    @contextmanager
    def _changing(self, tree: Any) -> Iterator[None]:
        """Mark the names that `tree` sets as differing between loop turns, while the block runs."""
        outer, self.changing = self.changing, self.changing | self._facts(tree).sets
        try:
            yield
        finally:
            self.changing = outer

    # Statements

    def _block(self, tree: Any, *statements: Any) -> None:
        with ExitStack() as rest:
            for statement in statements:
                with self._at(statement):
                    self.work.step()
                    self.run(statement)
                if self._facts(statement).may_return:
                    rest.enter_context(self.work.unsure())

    def _bind(self, targets: Any, value: Any) -> None:
        names = targets.children
        with self._at(targets):
            fits = len(names) == 1 or (isinstance(value, tuple) and len(value) == len(names))
            require(fits, f"cannot unpack {show(value)} into {len(names)} names")
            for name, item in zip(names, [value] if len(names) == 1 else value, strict=True):
                self._set(name, item)

    def _set(self, name: str, value: Any) -> None:
        require(name not in self._predefined() or name in values.REBINDABLE, f"'{name}' is built in, and cannot be set")
        if isinstance(self.names.get(name), _Written):
            raise GraphcError(
                f"'{name}' is a variable, and '=' would not change it", notes=[f"write it with {name} := ..."]
            )
        self.names[name] = value

    def _assign(self, tree: Any, targets: Any, value: Any) -> None:
        self._bind(targets, self.run(value))

    def _augment(self, tree: Any, name: Token, symbol: Token, value: Any) -> None:
        self._set(name, values.binary(symbol[0], self._name(name, name), self.run(value)))

    def _write(self, tree: Any, target: Any, value: Any) -> None:
        """Run `target := value`, which writes a param or a state, or a slice of one."""
        whole, *subscripts = target.children if target.data == "index" else [target]
        with self._at(target):
            require(whole.data == "name", "':=' writes a param or a state, or a slice of one")
        (name,) = whole.children
        variable = self._name(name, name)
        if not isinstance(variable, Value) or variable.node not in self.b.keys:
            raise GraphcError(
                f"'{name}' is not a param or a state", self.module.file.span(name), ["bind a name with '='"]
            )
        new = self.run(value)
        if subscripts:
            with self._at(target):
                new = values.with_slice(self._name(name, name), [self.run(each) for each in subscripts], new)
        self.b.assign(variable, new)
        self.names[name] = _Written(self.b.keys[variable.node])

    def _declare(self, tree: Any, kind: Token, name: Token, annotation: Any, first: Any) -> None:
        type, init = self.run(annotation), self.run(first) if first else 0
        (self.b.param if kind == "param" else self.b.state)(str(name), type, init)
        self.names[name] = _Written(self.b.key(str(name)))

    def _type(self, tree: Any, dtype: Token, *dims: Any) -> TensorType:
        if dtype not in DType.__members__:
            raise unknown("element type", dtype, DType.__members__).at(self.module.file.span(dtype))
        sizes = [self.run(dim) for dim in dims]
        with self._at(tree):
            require(not any(isinstance(size, str) for size in sizes), "a dimension's name takes no quotes")
            return DType[dtype][sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple) else sizes]

    def _condition(self, tree: Any) -> bool:
        with self._at(tree):
            return values.truth(self.run(tree))

    def _if(self, tree: Any, *parts: Any) -> None:
        with self.work.unsure():
            for condition, block in zip(parts[::2], parts[1::2], strict=False):
                if self._condition(condition):
                    self.run(block)
                    return
            if len(parts) % 2:
                self.run(parts[-1])

    def _for(self, tree: Any, targets: Any, over: Any, block: Any) -> None:
        with self._at(over):
            items = self.run(over)
            require(isinstance(items, tuple), f"cannot loop over {show(items)}; use a list or range(...)")
        keeps_length = self.changing.isdisjoint(self._facts(over).reads)
        with nullcontext() if keeps_length else self.work.unsure(), self._changing(tree):
            for item in self.work.turns(items, may_end_early=self._facts(block).may_return):
                self._bind(targets, item)
                self.run(block)

    def _return(self, tree: Any, value: Any) -> None:
        raise _Return(self.run(value), self.module.file.span(tree))

    def _effect(self, tree: Any, value: Any) -> None:
        """Run an expression that stands as a statement. Dropping a value is an error, except that of `print`."""
        last = value.children[-1].children[0] if value.data == "flow" else value
        prints = last.data == "call" and last.children[0] == "print"
        if self.run(value) is not None and not prints:
            raise GraphcError("the value of this expression is not used", notes=["bind it with '=', or return it"])

    # Expressions

    def _number(self, tree: Any, text: Token) -> float:
        with self._at(tree):
            require(len(text) < 70, "the number is too long")
        return int(text) if text.replace("_", "").isdigit() else float(text)

    def _string(self, tree: Any, text: Token) -> str:
        return text[1:-1]

    def _name(self, tree: Any, name: Token) -> Any:
        if name not in self.names:
            callable_ = name in self.module.definitions or registry.lookup(name)
            notes = [f"call it: {name}(...)"] if callable_ else did_you_mean(name, self.names)
            raise GraphcError(f"unknown name '{name}'", self.module.file.span(name), notes)
        value = self.names[name]
        return Value(self.b, self.b.latest[value.key]) if isinstance(value, _Written) else value

    def _group(self, tree: Any, inner: Any) -> Any:
        return self.run(inner)

    def _list(self, tree: Any, *items: Any) -> tuple[Any, ...]:
        return tuple(self.run(item) for item in items)

    def _choice(self, tree: Any, then: Any, condition: Any, otherwise: Any) -> Any:
        with self.work.unsure():
            return self.run(then if self._condition(condition) else otherwise)

    def _logic(self, operands: tuple[Any, ...], decides: bool) -> Any:
        """Evaluate a chain of `or` if `decides` is true, or else of `and`. Tensors are joined element by element."""
        result = self.run(operands[0])
        for operand in operands[1:]:
            with self._at(operands[0], operand), self.work.unsure():
                if isinstance(result, Value):
                    result = result | self.run(operand) if decides else result & self.run(operand)
                elif values.truth(result) != decides:
                    result = self.run(operand)
        return result

    def _or(self, tree: Any, *operands: Any) -> Any:
        return self._logic(operands, decides=True)

    def _and(self, tree: Any, *operands: Any) -> Any:
        return self._logic(operands, decides=False)

    def _negation(self, tree: Any, operand: Any) -> Any:
        with self._at(tree):
            value = self.run(operand)
            return ~value if isinstance(value, Value) else not values.truth(value)

    def _sum(self, tree: Any, first: Any, *rest: Any) -> Any:
        result = self.run(first)
        for symbol, operand in zip(rest[::2], rest[1::2], strict=True):
            with self._at(first, operand):
                result = self._counted(values.binary(symbol, result, self.run(operand)))
        return result

    _product = _comparison = _power = _sum

    def _sign(self, tree: Any, symbol: Token, operand: Any) -> Any:
        with self._at(tree):
            value = self.run(operand)
            require(isinstance(value, Value | Sym | int | float), f"cannot apply '{symbol}' to {show(value)}")
            return -value if symbol == "-" else value

    def _attribute(self, tree: Any, owner: Any, name: Token) -> Any:
        with self._at(name):
            return values.attribute(self.run(owner), name)

    def _index(self, tree: Any, owner: Any, *subscripts: Any) -> Any:
        with self._at(tree):
            # Taking one item of a named list is no work on all the others.
            whole = self._name(owner, *owner.children) if owner.data == "name" else self.run(owner)
            return values.index(whole, [self.run(subscript) for subscript in subscripts])

    def _slice(self, tree: Any, *parts: Any) -> slice:
        return slice(*(part and self.run(part) for part in parts))

    def _flow(self, tree: Any, first: Any, *stages: Any) -> Any:
        """Evaluate a chain of `|>` stages, which pipe a value into a call, and `after` stages, which only order it."""
        result = self.run(first)
        for stage in stages:
            (operand,) = stage.children
            if stage.data == "pipe":
                result = self._counted(self._apply(operand, [result]))
            else:
                with self._at(stage):
                    after = self.run(operand)
                    result = depend(result, *(after if isinstance(after, tuple) else [after]))
        return result

    def _call(self, tree: Any, *parts: Any) -> Any:
        return self._apply(tree, [])

    def _apply(self, tree: Any, piped: list[Any]) -> Any:
        """Evaluate a call of `print`, a `def`, a built-in or a library function, with `piped` as its first
        arguments.
        """
        name, arguments, scope = tree.children
        args, kwargs = self._arguments(arguments, piped)
        label = self._label(scope) if scope else None
        definition, function = self.module.definitions.get(name), registry.lookup(name)
        with self._at(tree) as place, self.b.reusing(label) if label and scope.startswith("&") else nullcontext():
            if name == "print" and not definition:
                require(args and not kwargs, "print takes values, with no names")
                return self._print(args, place)
            if definition:
                return self._call_definition(definition, args, kwargs, label, place)
            if name in values.BUILTINS and not kwargs and (not function or not values.has_tensor(tuple(args))):
                return values.builtin(name, args)
            if not function:
                error = unknown("function", name, [*self.module.definitions, *dir(nn), *values.BUILTINS])
                raise error.at(self.module.file.span(name))
            if label and "name" in inspect.signature(function).parameters:
                require("name" not in kwargs, "the layer is named twice")
                return function(*args, **kwargs, name=label)
            with self._scope(label):
                return function(*args, **kwargs)

    def _print(self, args: list[Any], place: Location) -> Any:
        """Print the arguments at compile time, tensors by their types, and have every run print the tensors' values.

        Return the first tensor, or the first argument if none is a tensor.
        """
        words = [str(x.type) if isinstance(x, Value) else x if isinstance(x, str) else show(x) for x in args]
        head = f"{Path(place.file).name}:{place.line}:{' ' + scope if (scope := self.b.current_origin().scope) else ''}"
        if (line := printable(" ".join([head, *words]))) not in self.said:
            self.said.add(line)
            print(line, file=sys.stderr)
        tensors, label = [x for x in args if isinstance(x, Value)], " ".join(x for x in args if isinstance(x, str))
        for x in tensors:
            self.b.printed[f"{PRINT}{len(self.b.printed)} {printable(f'{head} {label}'.strip())}"] = x
        return (tensors or args)[0]

    def _scope(self, label: str | None) -> AbstractContextManager[None]:
        return self.b.scope(label) if label else nullcontext()

    def _arguments(self, arguments: Any, args: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Evaluate a call's arguments, and return the positional ones, appended to `args`, and the keyword ones."""
        kwargs: dict[str, Any] = {}
        for argument in arguments.children:
            with self._at(argument):
                if argument.data == "keyword":
                    keyword, value = argument.children
                    require(keyword not in kwargs, f"the argument '{keyword}' is given twice")
                    kwargs[str(keyword)] = self.run(value)
                else:
                    require(not kwargs, "an argument without a name cannot follow one with a name")
                    args.append(self.run(argument))
        return args, kwargs

    def _label(self, scope: Token) -> str:
        """Return the scope name that follows `as`, with each `{expression}` filled in."""

        def fill(match: re.Match[str]) -> str:
            value = self.run(_parsed_expression(match[1]))
            require(type(value) in (int, str), f"a name can hold a whole number or a string, not {show(value)}")
            return str(value)

        try:
            label = re.sub(r"\{(.*?)\}", fill, scope.removeprefix("&"))
            require(all(label.split(".")), f"'{label}' is not a valid name")
        except GraphcError as error:
            error.location = self.module.file.span(scope)
            raise
        return label

    def _call_definition(
        self, definition: Definition, args: list[Any], kwargs: dict[str, Any], label: str | None, place: Location
    ) -> Any:
        """Run the body of a `def` with these arguments, and return its result, or None if it ends without a `return`.

        `label` names the scope of its variables. Without one, a `def` that itself declares variables gets a numbered
        scope, and any other runs in the caller's. `place` is where the call stands, for errors.
        """
        given = registry.bind_arguments(definition.name, definition.signature, args, kwargs)
        limits.check(self.depth + 1, limits.CALL_DEPTH, "calls inside one another")
        caller = self.module, self.names
        scope_of_call = self.b.layer(label, definition.name) if definition.is_layer else self._scope(label)
        with scope_of_call, self._changing(definition.tree) if self.changing else nullcontext():
            self.depth += 1
            try:
                self._enter(definition.module)
                for name, default in definition.parameters:
                    self.names[name] = given[name] if name in given else self.run(default)
                self.run(definition.tree.children[-1])
            except _Return as returned:
                return returned.value
            except GraphcError as error:
                scope = self.b.current_origin().scope
                note = f"in {definition.name}{f' ({scope})' if scope else ''}, called at {place}"
                if len(error.notes) < 10 and note not in error.notes:
                    error.notes.append(note)
                raise
            finally:
                self.depth -= 1
                self.module, self.names = caller
        return None


@functools.cache  # a name in a loop is filled in at each turn
def _parsed_expression(text: str) -> Any:
    return SourceFile("", text).parse("expression")
