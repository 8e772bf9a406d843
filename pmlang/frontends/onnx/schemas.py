"""What ONNX itself says of an operator: its domain, its attributes and the function that defines it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto

from pmlang.errors import FileFormatError, UnsupportedError
from pmlang.frontends.onnx.translation import TRANSLATORS
from pmlang.frontends.onnx.values import Value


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
