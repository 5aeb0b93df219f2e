"""Decides what each stored float tensor of a file is in training: a parameter, a buffer or a constant."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx

from graphc.backend.tensor_kinds import Kind, recorded_kinds
from graphc.frontend.onnx_import.exporters import Signature, has_made_up_name, layer_of, module_of
from graphc.frontend.onnx_import.layer_roles import LayerRoles
from graphc.frontend.onnx_import.ties import Tie, is_uniform, repeated_copies, tie_between, transposed_copies
from graphc.frontend.weights import ZERO
from graphc.ir import Lazy

# Why a tensor is undecided. Each follows a list of keys in the error.
NO_ROLE = "these are not like the weights of a layer, so they may be buffers or literals"
COMPUTED = "the exporter computed these from parameters, so they would not train as those do"
MAYBE_TIED = "these repeat another weight, to which they may be tied"
RECORDED = "the model that this file was exported from did not have these as plain parameters"
# The ops of PyTorch after which training the result is not training the parameter, and those that repeat its rows.
ARITHMETIC = re.compile(
    r"(mul|div|where|masked_fill|tri[lu]|exp|log|softplus|sigmoid|tanh|abs|r?sqrt|pow|_?softmax|\w*norm|matmul|mm)(_\d+)?"
)
LOOKUP = re.compile(r"(embedding|index|index_select|gather)(_\d+)?")
BROADCAST = re.compile(r"(expand|repeat)(_\d+)?")
LIFTED_LITERAL = re.compile(r"/Constant(_\d+)?_output_0$")  # a simplifier has made an initializer of the node


class Use(NamedTuple):
    """A use says what a stored tensor is to one node that takes it, such as a parameter or a buffer."""

    kind: Kind
    owner: object = None  # an exporter stores equal tensors once, and each owner gets a variable of its own
    doubt: str = ""  # why it is undecided
    is_numbered: bool = True  # whether the owners' keys are `name`, `name#2` and so on; else each is `name#<owner>`


class Roles:
    """This decides whether each stored tensor of a file is a parameter, a buffer or a constant, and which tensors are
    tied.

    A file from graphc or from PyTorch's dynamo exporter records the answers. In other files they are inferred from how
    each tensor is used.
    """

    def __init__(
        self, model: onnx.ModelProto, nodes: list[onnx.NodeProto], stored: Mapping[str, Lazy], fixed: Collection[str]
    ) -> None:
        """Read what the file records, and find its tied weights.

        `stored` holds the initializers, and `fixed` names the values that shapes and the like are computed from.
        """
        self.from_pytorch = model.producer_name == "pytorch"
        self._torchscript = self.from_pytorch and not any(node.metadata_props for node in model.graph.node)
        self._recorded, self._signature = recorded_kinds(model.graph), Signature(model.graph)
        copies: dict[str, str] = {}  # the stored tensor behind each result of an Identity
        for node in nodes:
            if node.op_type == "Identity" and (source := copies.get(node.input[0], node.input[0])) in stored:
                copies[node.output[0]] = source
        self._tensors = {**stored, **{name: stored[source] for name, source in copies.items()}}
        self._layers = LayerRoles(nodes, self._tensors, self._torchscript)
        self._use_counts = Counter(name for node in nodes for name in node.input)
        self._judged: dict[str, Use] = {}
        self.ties: dict[str, Tie] = {}
        floats = {name: data for name, data in stored.items() if data.type.dtype.is_float and name not in fixed}
        if self._signature.folded_from:
            self._tie_by_origin(floats)
        elif self.from_pytorch:
            self.ties, unsure = repeated_copies(nodes, copies, self._tensors)
            self.ties |= transposed_copies(floats)
            self._judged = {name: Use("undecided", doubt=MAYBE_TIED) for name in unsure}

    def _tie_by_origin(self, floats: Mapping[str, Lazy]) -> None:
        """Tie the tensors that the dynamo exporter made from one parameter."""
        by_parameter = defaultdict(list)
        for name in floats:
            if len(parameters := self._signature.parameters_in(name)) == 1:
                by_parameter[parameters[0]].append(name)
        for parameter, names in by_parameter.items():
            distinct: list[str] = []
            for name in sorted(names, key=lambda name: name != parameter):
                ties = (tie_between(floats[name], floats[other], other) for other in distinct)
                if tie := next(filter(None, ties), None):
                    self.ties[name] = tie
                    continue
                if parameter in distinct:
                    self._judged[name] = Use("undecided", doubt=MAYBE_TIED)
                distinct.append(name)

    def use(self, name: str, node: onnx.NodeProto | None, index: int, is_weight: bool) -> Use:
        """Return what the tensor is as input `index` of the node. `is_weight` says that a layer takes it as a weight.

        With None for `node`, as for an output of the graph, the use has no owner: it is that of the tensor itself.
        """
        if name in self._recorded:
            return Use(self._recorded[name], doubt=RECORDED)
        if name not in self._tensors:  # a copy inside a branch
            return Use("parameter") if is_weight else Use("undecided", doubt=NO_ROLE)
        if name not in self._judged:
            self._judged[name] = self._by_signature(name) or self._by_uses(name, is_weight)
        use = self._judged[name]
        if node is None or name.endswith(ZERO):
            return use
        is_numbered = (is_weight or self._is_own_parameter(name, node)) and self._is_merged_vector(name)
        if merged := self._merged_use(name, node, index):
            return merged._replace(is_numbered=is_numbered)
        if is_numbered:
            may_stand_in = self._use_counts[name] > 1 and self._signature.has_dropped_parameter(module_of(node))
            return use._replace(kind="parameter" if may_stand_in else use.kind, owner=self._owner(node, index))
        return use

    def statistic(self, name: str, node: onnx.NodeProto, index: int) -> Use:
        """Return the use of a tensor as the mean or the variance of a batch norm.

        It is a buffer. If its values are all equal, each layer and input `index` that takes it owns a copy.
        """
        return Use("buffer", self._owner(node, index) if self._is_merged_vector(name) else None)

    def is_folded(self, name: str) -> bool:
        """Say whether the dynamo exporter computed the tensor ahead of time."""
        return name in self._signature.folded_from

    def _owner(self, node: onnx.NodeProto, index: int) -> object:
        """Return a key for the layer and input that take a tensor, which is equal for two calls of one layer.

        TorchScript marks the tensors that it merged with `Identity`, so in its files any other reuse is real sharing.
        """
        return "" if self._torchscript else layer_of(node), index

    def _is_merged_vector(self, name: str) -> bool:
        """Say whether a tensor is a vector of equal values, and so may stand for several that the exporter merged.

        Two layers that take the same ones or zeros need not be tied.
        """
        return name in self._tensors and self._tensors[name].type.rank <= 1 and is_uniform(self._tensors[name])

    def _is_own_parameter(self, name: str, node: onnx.NodeProto) -> bool:
        """Say whether a tensor is a parameter of the node's module, or stands for an equal one that the exporter
        dropped.
        """
        own = f"{module_of(node)}.{name.rpartition('.')[2]}" if name in self._signature.parameters else ""
        return own in self._signature.parameters and (own == name or own in self._signature.dropped)

    def _merged_use(self, name: str, node: onnx.NodeProto, index: int) -> Use | None:
        """Return the use of a tensor that several nodes take, or None unless the dynamo exporter recorded what this
        node meant.
        """
        signature = self._signature
        if self._use_counts[name] < 2 or (given := signature.arguments_of(node)) is None:
            return None
        origins = signature.origins_of(name)
        own = [target for target in given if target in origins]
        dropped = [target for target in given if target in signature.dropped]
        if node.op_type.endswith("Normalization") and index and len(given) == len(node.input) - 1:
            meant = given[index - 1]
        elif own:
            meant = own[0]
        elif dropped:
            meant = dropped[-1 if node.op_type == "Add" or index == 2 else 0]  # a bias comes after its weight
        elif origins and not given and signature.takes_nothing_stored(node) and self._is_merged_vector(name):
            return Use("buffer", f"{node.output[0]}.{index}")  # a literal, such as the ones of a norm without a gain
        else:
            return None
        if meant in origins:
            return self._judged[name]._replace(owner=name)
        return Use("parameter" if meant in signature.parameters else "buffer", meant)

    def _by_signature(self, name: str) -> Use | None:
        """Return the use that follows from what the dynamo exporter recorded for the tensor, or None if it recorded
        nothing.
        """
        signature, is_number = self._signature, self._tensors[name].type.size == 1
        if name.endswith(ZERO):
            return Use("parameter")
        if name in signature.targets:
            return Use("parameter" if name in signature.parameters else "buffer")
        if name not in signature.folded_from:
            return None
        if not signature.parameters_in(name):
            return Use("constant" if is_number else "buffer")
        steps = [step for step in (name, *signature.folded_from[name]) if step not in signature.computed]
        steps = [step for step in steps if step not in signature.targets]
        if any(map(ARITHMETIC.fullmatch, steps)) and not any(map(LOOKUP.fullmatch, steps)):
            return Use("undecided", doubt=COMPUTED)
        repeats = any(LOOKUP.fullmatch(step) or BROADCAST.fullmatch(step) for step in steps)
        return Use("repeated" if repeats else "parameter")

    def _by_uses(self, name: str, is_weight: bool) -> Use:
        """Infer the use of a tensor for which nothing is recorded, from its name and from the nodes that take it."""
        is_number = self._tensors[name].type.size == 1
        if self._torchscript and LIFTED_LITERAL.search(name):
            return Use("constant" if is_number else "buffer")
        is_unseen = is_weight and not self._use_counts[name]  # only a branch of an `If` takes it
        if is_unseen or self._layers.is_parameter(name):
            return Use("parameter")
        if is_number and (not self._torchscript or has_made_up_name(name) or name.startswith(("/", "onnx::"))):
            return Use("constant")
        # An exporter that records what it folds has named every parameter by now.
        return Use("buffer") if self._signature.folded_from else Use("undecided", doubt=NO_ROLE)
