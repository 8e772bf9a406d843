"""Translating the nodes of a graph, a branch, a loop's body or a function, with ONNX's own schemas."""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from pmlang.errors import FileFormatError, LimitError, PmlangError, UnsupportedError
from pmlang.frontends.onnx import operators  # noqa: F401  (fills the table)
from pmlang.frontends.onnx.builder import Builder
from pmlang.frontends.onnx.translation import TRANSLATORS, Operator, modernize
from pmlang.frontends.onnx.values import MAX_DEPTH, Value
from pmlang.ops.defining import SizeNeededError


def domain_of(named: Any) -> str:
    return "" if named.domain == "ai.onnx" else named.domain


def opsets_of(owner: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(opset): opset.version for opset in owner.opset_import}


def all_nodes(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs."""
    pending = list(nodes)
    for node in pending:
        yield node
        pending += [
            inner
            for attribute in node.attribute
            if attribute.type == AttributeProto.GRAPH
            for inner in attribute.g.node
        ]


def full_name(node: NodeProto) -> str:
    return f"{domain_of(node)}.{node.op_type}".removeprefix(".")


def schema_of(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    """None if ONNX has no such operator."""
    return _schema(node.op_type, domain_of(node), opsets.get(domain_of(node), 1))


@cache
def _schema(op_type: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        schema = onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None
    # The first versions of some activations have no function, and differ only by a hint for memory.
    later = _schema(op_type, domain, 6) if opset < 6 and "consumed_inputs" in schema.attributes else None
    return later if has_body(later) and op_type not in TRANSLATORS else schema


def has_body(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def require_fit(schema: Any, opset: int, attributes: Iterable[str], operands: Sequence[Any]) -> None:
    if unknown := set(attributes) - _attribute_names(schema):
        raise UnsupportedError(f"it has no attribute '{min(unknown)}' in opset {opset}")
    if len(operands) < schema.min_input:
        raise FileFormatError(f"it needs {schema.min_input} inputs, and has {len(operands)}")


@cache
def _attribute_names(schema: Any) -> frozenset[str]:
    return frozenset(schema.attributes)


def default_attributes(schema: Any) -> dict[str, AttributeProto]:
    return {
        key: attribute.default_value
        for key, attribute in schema.attributes.items()
        if attribute.default_value.type
    }


def function_body(
    schema: Any,
    opset: int,
    node: NodeProto,
    given: Mapping[str, AttributeProto],
    operands: Sequence[Value | None],
) -> FunctionProto:
    """The function by which ONNX defines an operator. It may be written in a later opset than the model's."""
    if not has_body(schema):
        raise UnsupportedError(f"pmlang doesn't have the operator {full_name(node)}")
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((version for version in versions if version <= opset), default=min(versions))
    if schema.has_function:
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))
    inputs = [name if value else "" for name, value in zip(node.input, operands)]
    call = NodeProto(
        op_type=node.op_type, domain=node.domain, input=inputs, output=node.output, attribute=given.values()
    )
    for attribute, name in zip(call.attribute, given):
        attribute.name = name
    types = [_type_proto(operand).SerializeToString() for operand in operands]
    try:
        body = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    except (RuntimeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise FileFormatError(str(error)) from None
    if not body:
        raise UnsupportedError("ONNX doesn't define it for these attributes and types")
    function = FunctionProto.FromString(body)
    if node.op_type == "Celu":  # its constant has the shape (1,), which would give a scalar an axis
        for attribute in (
            attribute for inner in function.node for attribute in inner.attribute if attribute.HasField("t")
        ):
            del attribute.t.dims[:]
    return function


def _type_proto(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.dims]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _in_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """Each node after those it reads. The format demands that, but converters don't all keep to it."""
    maker = {name: k for k, node in enumerate(nodes) for name in node.output if name}
    needs = {
        k: sorted({maker[name] for inner in all_nodes([node]) for name in inner.input if name in maker})
        for k, node in enumerate(nodes)
    }
    if all(needed < k for k in needs for needed in needs[k]):
        return nodes
    try:
        return [nodes[k] for k in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise FileFormatError(f"the value '{nodes[error.args[1][0]].output[0]}' depends on itself") from None


@dataclass
class Scope:
    values: MutableMapping[str, Value | None]
    opsets: Mapping[str, int]
    prefix: str | None = None  # before the names of its values; None in the main graph, which keeps them
    renamed: Mapping[str, str] = field(default_factory=dict)
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the function that it is in
    depth: int = 0

    def __getitem__(self, name: str) -> Value | None:
        if name and name not in self.values:
            raise FileFormatError(f"nothing in the model gives a value to '{name}'")
        return self.values[name] if name else None


class Walker:
    def __init__(self, builder: Builder, model: onnx.ModelProto) -> None:
        self.builder, self._model = builder, model
        self._functions = {
            (domain_of(function), function.name, function.overload): function for function in model.functions
        }
        self._sizes: dict[int, int] = {}  # by the id of a function

    def refuse_unsupported(self) -> None:
        """Raise one error that lists every operator of the model that has no translation."""
        owners: list[Any] = [self._model]
        missing = set()
        for owner in owners:
            opsets = opsets_of(self._model) | opsets_of(owner)
            for node in all_nodes(owner.graph.node if owner is self._model else owner.node):
                if (function := self._local_function(node)) is not None:
                    owners += [] if any(function is owner for owner in owners) else [function]
                elif full_name(node) not in TRANSLATORS and not has_body(schema_of(node, opsets)):
                    missing.add(full_name(node))
        if missing:
            raise UnsupportedError(
                f"the model uses operators that pmlang doesn't have: {', '.join(sorted(missing))}"
            )

    def _local_function(self, node: NodeProto) -> FunctionProto | None:
        return (
            self._functions.get((domain_of(node), node.op_type, node.overload)) if self._functions else None
        )

    def _least_size(self, nodes: Sequence[NodeProto], depth: int) -> int:
        """How many nodes these are sure to expand to. A branch or a loop's body might never run."""
        if depth > MAX_DEPTH:
            raise LimitError(f"functions and subgraphs nest more than {MAX_DEPTH} deep")
        called = [function for node in nodes if (function := self._local_function(node)) is not None]
        for function in called:
            if id(function) not in self._sizes:
                self._sizes[id(function)] = self._least_size(function.node, depth + 1)
        return len(nodes) + 1 + sum(self._sizes[id(function)] for function in called)

    def run(self, nodes: Sequence[NodeProto], scope: Scope) -> None:
        self.builder.expanded.foresee(self._least_size(nodes, scope.depth))
        self.builder.expanded.spend(len(nodes) + 1)
        for node in _in_order(nodes):
            try:
                results = self._translate(node, scope)
            except SizeNeededError as error:
                what = error.message.partition(" must be")[0]
                raise _at(node, self.builder.needed_error(what, self.builder.size_feeds, [])) from None
            except PmlangError as error:
                raise _at(node, error) from None
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise _at(
                    node, FileFormatError(f"its inputs or attributes are malformed ({error!r})")
                ) from error
            scope.values.update((name, value) for name, value in zip(node.output, results) if name)

    def _name(self, name: str, scope: Scope) -> str:
        if not name or scope.prefix is None:
            return name
        return scope.renamed.get(name) or self.builder.fresh(f"{scope.prefix}/{name}")

    def _translate(self, node: NodeProto, scope: Scope) -> Sequence[Value | None]:
        operands = [scope[name] for name in node.input]
        names = [self._name(name, scope) for name in node.output]
        given = _attributes(node, scope)
        if (function := self._local_function(node)) is not None:
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._call(function, operands, names, defaults | given, scope)
        schema, opset = schema_of(node, scope.opsets), scope.opsets.get(domain_of(node), 1)

        def expand() -> list[Value | None]:
            body = function_body(schema, opset, node, given, operands)
            return self._call(body, operands, names, default_attributes(schema) | given, scope)

        def run_subgraph(graph: GraphProto, inputs: Sequence[Value]) -> list[Value]:
            prefix = next(filter(None, names), node.op_type)
            return self._subgraph(graph, inputs, replace(scope, prefix=prefix))

        if full_name(node) not in TRANSLATORS:
            return expand()
        if schema is not None:
            require_fit(schema, opset, given, operands)
        attributes = {key: _plain(onnx.helper.get_attribute_value(value)) for key, value in given.items()}
        own_name = node.name if scope.prefix is None else ""
        op = Operator(
            self.builder, node.op_type, own_name, opset, operands, attributes, names, run_subgraph, expand
        )
        if opset < 7 and not domain_of(node):
            modernize(op)
        results = TRANSLATORS[full_name(node)](op)
        results = [results] if isinstance(results, Value) else results
        if any(names[len(results) :]):
            raise UnsupportedError(f"pmlang doesn't compute its output '{node.output[len(results)]}'")
        return results

    def _call(
        self,
        function: FunctionProto,
        operands: Sequence[Value | None],
        names: Sequence[str],
        arguments: Mapping[str, AttributeProto],
        outer: Scope,
    ) -> list[Value | None]:
        values: dict[str, Value | None] = dict.fromkeys(function.input) | dict(zip(function.input, operands))
        prefix, opsets = next(filter(None, names), function.name), {**outer.opsets, **opsets_of(function)}
        scope = Scope(values, opsets, prefix, dict(zip(function.output, names)), arguments, outer.depth + 1)
        self.run(function.node, scope)
        return [scope[formal] if name else None for formal, name in zip(function.output, names)]

    def _subgraph(self, graph: GraphProto, inputs: Sequence[Value], outer: Scope) -> list[Value]:
        scope = replace(outer, values=ChainMap({}, outer.values), renamed={}, depth=outer.depth + 1)
        for tensor in graph.initializer:
            scope.values[tensor.name] = self.builder.initializer(tensor, self._name(tensor.name, scope))
        scope.values.update(zip((declared.name for declared in graph.input), inputs))
        self.run(graph.node, scope)
        return [value for declared in graph.output if (value := scope[declared.name]) is not None]


def _attributes(node: NodeProto, scope: Scope) -> dict[str, AttributeProto]:
    """A node's attributes. In a function, one may refer to the caller's, and is absent if that is."""
    return {
        attribute.name: scope.arguments[attribute.ref_attr_name] if attribute.ref_attr_name else attribute
        for attribute in node.attribute
        if not attribute.ref_attr_name or attribute.ref_attr_name in scope.arguments
    }


def _at(node: NodeProto, error: PmlangError) -> PmlangError:
    label = node.name or next(iter(node.output), "")
    error.message = f"{node.op_type} '{label}': {error.message}"
    error.args = (error.message,)
    return error


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
