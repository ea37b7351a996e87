"""Walks a model's graph and turns each node into primitives."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, helper
from onnx.defs import OpSchema

from buildsys.errors import BuildError
from buildsys.frontend import schemas, vanishing
from buildsys.frontend.builder import Builder
from buildsys.frontend.call import OPERATORS, Call, Operand, TensorList
from buildsys.frontend.custom import import_custom
from buildsys.frontend.element_types import storage_of
from buildsys.frontend.heads import add_head, has_head
from buildsys.frontend.labels import label_table
from buildsys.frontend.model_reader import TensorReader, node_name, tensors_read
from buildsys.frontend.operators import experimental
from buildsys.frontend.operators.sequences import as_outputs
from buildsys.frontend.refusal import Refusal, UnsupportedModel, expect
from buildsys.frontend.signature import DeclaredInput
from buildsys.ir.dtypes import DType
from buildsys.ir.interning import postorder
from buildsys.ir.scalar import Value, cast, integer
from buildsys.ir.tensor import Graph, Leeway, Origin
from buildsys.recipe.options import CustomOperator, Interface

# Inputs that are no inputs of the graph. Every element of each is a number, or the size of the dimension that is named.
Filled: TypeAlias = Mapping[str, int | str]

_DEEPEST_NESTING = 48
# ONNX Runtime takes these in ONNX's domain at any opset, and its optimiser puts the first two there.
_OUTSIDE_OPSETS = ("LayerNormalization", "SimplifiedLayerNormalization", *experimental.NAMES)
# Operators of com.microsoft that ONNX has since adopted.
_NOW_STANDARD: dict[str, dict[str, int]] = {
    **{name: {} for name in ("GatherND", "Range", "Trilu")},
    "LinearAttention": {"state_window": 0},
    "CausalConvWithState": {"ndim": 1, "state_window": 0, "channels_last": 0},
}


class _Skipped(Exception):
    """A node needs the result of one that was refused."""


@dataclass(frozen=True)
class _Scope:
    opsets: Mapping[str, int]
    values: ChainMap[str, Operand] = field(default_factory=ChainMap)
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the function that is being expanded
    prefix: str = ""
    origin: Origin | None = None  # inside a standard operator's function body, that operator's node
    depth: int = 0


class Importer:
    def __init__(
        self, model: ModelProto, tensors: TensorReader, graph: Builder, rules: Sequence[CustomOperator]
    ) -> None:
        self.rules, self.unused_rules = rules, list(rules)
        self.model, self.tensors, self.graph = model, tensors, graph
        self.functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self.refusals: dict[str, Exception] = {}

    def run(
        self, declared: Mapping[str, DeclaredInput], output_names: list[str], interface: Interface, filled: Filled
    ) -> tuple[Graph, dict[str, Value]]:
        graph, scope = self.graph, _Scope(_opsets(self.model.opset_import))
        opset = scope.opsets.get("", schemas.NEWEST_OPSET)
        if opset > schemas.NEWEST_OPSET:
            raise BuildError(f"the model uses opset {opset}; the newest that is supported is {schemas.NEWEST_OPSET}")
        inputs, graph.has_state = [], bool(interface.state)
        for name, each in declared.items():
            if name in filled:
                scope.values[name] = _filled_input(graph, name, storage_of(each.type), filled[name])
                continue
            inputs.append(Value(graph.fresh_name(name), storage_of(each.type), graph.dimensions.shape(name)))
            scope.values[name] = graph.typed(inputs[-1], each.type)
            graph.known.shapes.add(inputs[-1].shape)
        if (labels := label_table(self.model.graph)) is not None and labels.name not in scope.values:
            scope.values[labels.name] = graph.constant(np.arange(len(labels.string_data)), labels.name)
        try:
            results = self._graph(self.model.graph, scope, output_names)
        except _Skipped:
            raise UnsupportedModel(
                list(self.refusals.items()), graph.known.inputs_behind(graph.measured_operands)
            ) from None
        except Refusal as refusal:
            raise BuildError(f"the model is malformed: {refusal}") from None
        given: dict[str, Value] = {}
        for name, value in zip(output_names, results, strict=True):
            if value is None:
                raise BuildError(f"the model's output {name!r} is not a tensor, but an empty optional")
            graph.origin = Origin(name, "Identity")
            given |= as_outputs(graph, name, value)
        given, head = add_head(graph, interface, inputs, given) if has_head(interface) else (given, None)
        outputs: dict[str, Value] = {}
        squeezes = frozenset((name, axis) for name, value in given.items() for axis in graph.vanishing.get(value, ()))
        for name, value in given.items():
            if graph.region.symbols or value not in graph.known.producers or value in outputs.values():
                graph.origin = Origin(name, "Identity")
                value = graph.view(value, value.shape, lambda at: at)
            outputs[name] = value
        requirements = tuple(graph.region.requirements.values())
        ends = [*((value.name, value) for value in inputs), *outputs.items()]
        low_bit = {name: graph.low_bit_types[value] for name, value in ends if value in graph.low_bit_types}
        region = graph.region
        in_use = {*graph.dimensions.typical(), *region.symbols}
        sizes = {symbol: size for symbol, size in graph.typical_sizes().items() if symbol in in_use}
        nodes, loops = tuple(region.nodes), tuple(region.loops)
        named = {name: x for name, x in scope.values.items() if isinstance(x, Value) and x not in graph.low_bit_types}
        parts = (nodes, sizes, requirements, low_bit, region.measured, loops)
        mask = head and head.inputs.get("mask")
        masks = (mask,) if mask else tuple(value for value in inputs if len(value.shape) == 2)
        for rule in self.unused_rules:
            raise BuildError(f"{rule.place}: the operator rule '{rule.match}' matches no node")
        whole = Graph(tuple(inputs), outputs, *parts, head=head, masks=masks, leeway=Leeway(squeezes=squeezes))
        return replace(whole, narrowed=graph.dimensions.narrowed, sample_rules=graph.sample_rules), named

    def _graph(self, proto: GraphProto, scope: _Scope, outputs: Sequence[str]) -> list[Operand]:
        nodes = _needed_nodes(proto.node, outputs)
        used = {*outputs, *(name for node in nodes for name in tensors_read(node))}
        stored: list[tuple[str, Any]] = [(tensor.name, tensor) for tensor in proto.initializer]
        for name, tensor in stored + [(sparse.values.name, sparse) for sparse in proto.sparse_initializer]:
            if name in used and name not in scope.values.maps[0]:
                try:
                    scope.values[name] = self.graph.constant(self.tensors.read(tensor), scope.prefix + name)
                except Refusal as refusal:
                    raise BuildError(f"the model's tensor {name!r}: {refusal}") from None
        return self._nodes(nodes, scope, outputs)

    def _nodes(self, nodes: Iterable[NodeProto], scope: _Scope, outputs: Sequence[str]) -> list[Operand]:
        expect(scope.depth < _DEEPEST_NESTING, f"functions and subgraphs nest more than {_DEEPEST_NESTING} deep")
        outer, lost = self.graph.origin, set[str]()
        for node in nodes:
            name = scope.prefix + node_name(node)
            self.graph.origin = scope.origin or Origin(name, node.op_type)
            try:
                self._node(node, scope, skip=bool(lost) and not lost.isdisjoint(tensors_read(node)))
                continue
            except _Skipped:
                pass
            # Operators check what a valid model can get wrong. Operands of a wrong rank may still trip one up.
            except (Refusal, ValueError, IndexError, ZeroDivisionError) as error:
                if scope.origin is not None:
                    raise
                self.refusals[f"{name!r} ({_qualified_name(node)})"] = _as_refusal(error)
            lost.update(filter(None, node.output))
        self.graph.origin = outer
        if lost:
            raise _Skipped
        return [_look_up(scope.values, name) for name in outputs]

    def _node(self, node: NodeProto, scope: _Scope, skip: bool) -> None:
        """With `skip`, only whether the operator exists is checked."""
        function = self.functions.get((node.domain, node.op_type, node.overload))
        if function is None and node.domain == "com.microsoft" and node.op_type in _NOW_STANDARD:
            node, scope = _as_standard(node), replace(scope, opsets={**scope.opsets, "": schemas.NEWEST_OPSET})
        if not _domain(node.domain) and scope.opsets.get("", 0) < experimental.ADOPTED.get(node.op_type, 0):
            scope = replace(scope, opsets={**scope.opsets, "": experimental.ADOPTED[node.op_type]})
            node = experimental.as_adopted(node)
        names = [self.graph.origin, Origin(self.graph.origin.name, _qualified_name(node))]
        rule = next((each for each in reversed(self.rules) if not scope.origin and each.matches(names)), None)
        schema = _definition(node, scope.opsets) if function is None and rule is None else None
        if skip:
            raise _Skipped
        node = _with_arguments(node, scope.arguments)
        operands = [_look_up(scope.values, name) for name in node.input]
        first_new = len(self.graph.region.nodes)
        if self.graph.vanishing and (rule or any(each.type == AttributeProto.GRAPH for each in node.attribute)):
            vanishing.forbid_all(self.graph, [scope.values.get(name) for name in tensors_read(node)])
        if rule is not None:
            self.unused_rules = [each for each in self.unused_rules if each is not rule]
            schema = schemas.find_schema(_domain(node.domain), node.op_type, scope.opsets.get(_domain(node.domain), 1))
            defaults = function.attribute_proto if function else _defaults(schema)
            attributes = {each.name: self._attribute(each, scope) for each in (*defaults, *node.attribute)}
            results = import_custom(self.graph, rule, operands, attributes, [bool(name) for name in node.output])
        elif function is None:
            results = self._operator(node, schema, operands, scope)
            if self.graph.vanishing and _qualified_name(node) in OPERATORS:  # A function body's nodes have done it.
                vanishing.follow(self.graph, operands, results, partial(self._operator, node, schema, scope=scope))
        else:
            results = self._function(function, node, operands, function.attribute_proto, scope)
        self._bind(node, results, scope, first_new)

    def _operator(
        self, node: NodeProto, schema: OpSchema | None, operands: list[Operand], scope: _Scope
    ) -> list[Operand]:
        operator, opset = OPERATORS.get(_qualified_name(node)), scope.opsets.get(_domain(node.domain), 1)
        types = [self.graph.type(each) if isinstance(each, Value) else None for each in operands]
        defaults = _defaults(schema)
        if schema is not None:
            schemas.check_node(schema, node, types)
        if operator is None:
            described = [(self.graph.type(x), x.shape) if isinstance(x, Value) else None for x in operands]
            body = schema and schemas.function_body(schema, node, opset, described)
            if not body:
                raise Refusal("the operator is not supported with these inputs and attributes")
            return self._function(body, node, operands, defaults, replace(scope, origin=self.graph.origin))
        for element in types:
            expect(operator.low_bit or not isinstance(element, str), f"it cannot compute in {element}")
        attributes = {each.name: self._attribute(each, scope) for each in (*defaults, *node.attribute)}
        call = Call(node.op_type, opset, operands, attributes, [bool(name) for name in node.output])
        call.sees_sequences = any(isinstance(scope.values.get(name), TensorList) for name in tensors_read(node))
        results = operator.implementation(self.graph, call)
        unread = [each.name for each in node.attribute if each.name not in call.read and each not in defaults]
        expect(not unread, f"the attribute {', '.join(unread)} is not supported")
        return list(results) if isinstance(results, Sequence) else [results]

    def _bind(self, node: NodeProto, results: list[Operand], scope: _Scope, first_new: int) -> None:
        for position, name in enumerate(node.output):
            if name:
                expect(position < len(results), f"its output {position} is not supported")
                result = results[position]
                is_newest = len(self.graph.region.nodes) > first_new and self.graph.region.nodes[-1].output is result
                if isinstance(result, Value) and is_newest and len(node.output) == 1:
                    result = self.graph.name_result(result, scope.prefix + name)
                scope.values[name] = self.graph.with_short_extents(result) if isinstance(result, Value) else result

    def _function(
        self,
        body: FunctionProto,
        node: NodeProto,
        operands: list[Operand],
        defaults: Iterable[AttributeProto],
        outer: _Scope,
    ) -> list[Operand]:
        expect(len(operands) <= len(body.input), f"it cannot take {len(operands)} inputs")
        scope = _Scope(
            opsets={**outer.opsets, **_opsets(body.opset_import)},
            values=ChainMap(dict.fromkeys(body.input) | dict(zip(body.input, operands, strict=False))),
            arguments={each.name: each for each in (*defaults, *node.attribute)},
            prefix=f"{self.graph.origin.name}/",
            origin=outer.origin,
            depth=outer.depth + 1,
        )
        outputs = [formal if actual else "" for formal, actual in zip(body.output, node.output, strict=False)]
        return self._nodes(_needed_nodes(body.node, outputs), scope, outputs)

    def _subgraph(self, proto: GraphProto, outer: _Scope, operands: Sequence[Operand]) -> list[Operand]:
        expect(len(operands) == len(proto.input), f"its subgraph takes {len(proto.input)} inputs, not {len(operands)}")
        values = outer.values.new_child({info.name: each for info, each in zip(proto.input, operands, strict=True)})
        scope = replace(outer, values=values, depth=outer.depth + 1)
        results = self._graph(proto, scope, [info.name for info in proto.output])
        vanishing.forbid_all(self.graph, results)
        return results

    def _attribute(self, attribute: AttributeProto, scope: _Scope) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in value]
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self.tensors.read(value)
            case AttributeProto.GRAPH:
                return partial(self._subgraph, value, scope)
        return value


def _filled_input(graph: Builder, name: str, dtype: DType, filling: int | str) -> Value:
    graph.origin = Origin(name, "input")
    element = integer(graph.dimensions.extent(filling) if isinstance(filling, str) else filling)
    return graph.map(graph.dimensions.shape(name), lambda at: cast(element, dtype), dtype)


def _definition(node: NodeProto, opsets: Mapping[str, int]) -> OpSchema | None:
    """ONNX's definition of the node's operator, if it has one. Refuses an operator that cannot be built."""
    domain = _domain(node.domain)
    opset = opsets.get(domain, 1)
    schema = schemas.find_schema(domain, node.op_type, opset)
    is_known = _qualified_name(node) in OPERATORS or (schema and schemas.has_function_body(schema))
    expect(is_known, "the operator is not supported")
    if domain == "" and node.op_type not in _OUTSIDE_OPSETS:
        expect(domain in opsets, "the model names no opset")
        expect(schema, f"the operator is not defined in opset {opset}")
        newer = schemas.find_schema(domain, node.op_type, max(opset, schemas.OLDEST_OPSET))
        unchanged = schema and newer and schema.since_version == newer.since_version
        expect(unchanged, f"opset {opset} is older than {schemas.OLDEST_OPSET}, the oldest that is supported")
    return schema


def _as_standard(node: NodeProto) -> NodeProto:
    """Less the attributes that only ONNX Runtime has, where they have their defaults."""
    usual = _NOW_STANDARD[node.op_type]
    kept = (each for each in node.attribute if usual.get(each.name) != helper.get_attribute_value(each))
    return NodeProto(name=node.name, op_type=node.op_type, input=node.input, output=node.output, attribute=kept)


def _defaults(schema: OpSchema | None) -> list[AttributeProto]:
    return [each.default_value for each in schema.attributes.values() if each.default_value.name] if schema else []


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _qualified_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else node.op_type


def _opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imports}


def _look_up(values: MutableMapping[str, Operand], name: str) -> Operand:
    expect(not name or name in values, f"nothing defines the tensor {name!r} before it is used")
    return values[name] if name else None


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    refusal = Refusal(f"its inputs and attributes do not fit together ({error})")
    refusal.__cause__ = error
    return refusal


def _needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes that `outputs` depend on, in the file's order as far as that is one in which they can run."""
    nodes = list(nodes)
    producers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    before = [[producers[name] for name in tensors_read(node) if name in producers] for node in nodes]
    needed = postorder([producers[name] for name in outputs if name in producers], before.__getitem__)
    return [nodes[position] for position in postorder(sorted(needed), before.__getitem__)]


def _with_arguments(node: NodeProto, arguments: Mapping[str, AttributeProto]) -> NodeProto:
    """Resolves the attributes that refer to those of the enclosing function."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    resolved = NodeProto(name=node.name, op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
    for attribute in node.attribute:
        source = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = attribute.name
    return resolved
