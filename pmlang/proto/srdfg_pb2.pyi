from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class File(_message.Message):
    __slots__ = ("format", "version", "graph", "data", "checksum")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    format: str
    version: int
    graph: Graph
    data: _containers.RepeatedScalarFieldContainer[bytes]
    checksum: int
    def __init__(self, format: _Optional[str] = ..., version: _Optional[int] = ..., graph: _Optional[_Union[Graph, _Mapping]] = ..., data: _Optional[_Iterable[bytes]] = ..., checksum: _Optional[int] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("nodes", "arrays")
    NODES_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    arrays: _containers.RepeatedCompositeFieldContainer[Array]
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., arrays: _Optional[_Iterable[_Union[Array, _Mapping]]] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("dtype", "shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("kind", "name", "is_named", "op_name", "parent", "args", "kwargs", "shape", "dependencies", "domain", "children", "aliases", "writes", "variable", "lowering")
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    IS_NAMED_FIELD_NUMBER: _ClassVar[int]
    OP_NAME_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    KWARGS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DEPENDENCIES_FIELD_NUMBER: _ClassVar[int]
    DOMAIN_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    VARIABLE_FIELD_NUMBER: _ClassVar[int]
    LOWERING_FIELD_NUMBER: _ClassVar[int]
    kind: str
    name: str
    is_named: bool
    op_name: str
    parent: int
    args: _containers.RepeatedCompositeFieldContainer[Value]
    kwargs: _containers.RepeatedCompositeFieldContainer[Entry]
    shape: Sequence
    dependencies: _containers.RepeatedScalarFieldContainer[int]
    domain: _containers.RepeatedScalarFieldContainer[int]
    children: _containers.RepeatedScalarFieldContainer[int]
    aliases: _containers.RepeatedCompositeFieldContainer[Alias]
    writes: _containers.RepeatedScalarFieldContainer[int]
    variable: int
    lowering: Lowering
    def __init__(self, kind: _Optional[str] = ..., name: _Optional[str] = ..., is_named: _Optional[bool] = ..., op_name: _Optional[str] = ..., parent: _Optional[int] = ..., args: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., kwargs: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., shape: _Optional[_Union[Sequence, _Mapping]] = ..., dependencies: _Optional[_Iterable[int]] = ..., domain: _Optional[_Iterable[int]] = ..., children: _Optional[_Iterable[int]] = ..., aliases: _Optional[_Iterable[_Union[Alias, _Mapping]]] = ..., writes: _Optional[_Iterable[int]] = ..., variable: _Optional[int] = ..., lowering: _Optional[_Union[Lowering, _Mapping]] = ...) -> None: ...

class Alias(_message.Message):
    __slots__ = ("node", "name")
    NODE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    node: int
    name: str
    def __init__(self, node: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("key", "value")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: Value
    def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Sequence(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, items: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("node", "integer", "real", "truth", "text", "list", "tuple", "dict", "array", "numpy_scalar", "wide_integer", "complex", "slice", "range", "dtype", "raw", "opaque")
    NODE_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    TRUTH_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    DICT_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    NUMPY_SCALAR_FIELD_NUMBER: _ClassVar[int]
    WIDE_INTEGER_FIELD_NUMBER: _ClassVar[int]
    COMPLEX_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    RANGE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_FIELD_NUMBER: _ClassVar[int]
    node: int
    integer: int
    real: float
    truth: bool
    text: str
    list: Sequence
    tuple: Sequence
    dict: Sequence
    array: int
    numpy_scalar: int
    wide_integer: bytes
    complex: Sequence
    slice: Sequence
    range: Sequence
    dtype: str
    raw: bytes
    opaque: str
    def __init__(self, node: _Optional[int] = ..., integer: _Optional[int] = ..., real: _Optional[float] = ..., truth: _Optional[bool] = ..., text: _Optional[str] = ..., list: _Optional[_Union[Sequence, _Mapping]] = ..., tuple: _Optional[_Union[Sequence, _Mapping]] = ..., dict: _Optional[_Union[Sequence, _Mapping]] = ..., array: _Optional[int] = ..., numpy_scalar: _Optional[int] = ..., wide_integer: _Optional[bytes] = ..., complex: _Optional[_Union[Sequence, _Mapping]] = ..., slice: _Optional[_Union[Sequence, _Mapping]] = ..., range: _Optional[_Union[Sequence, _Mapping]] = ..., dtype: _Optional[str] = ..., raw: _Optional[bytes] = ..., opaque: _Optional[str] = ...) -> None: ...

class Lowering(_message.Message):
    __slots__ = ("opcode_names", "opcodes", "operands", "type_names", "constant_types", "constant_words", "segments", "variables", "arrays", "origin", "wholes", "annotations")
    OPCODE_NAMES_FIELD_NUMBER: _ClassVar[int]
    OPCODES_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    TYPE_NAMES_FIELD_NUMBER: _ClassVar[int]
    CONSTANT_TYPES_FIELD_NUMBER: _ClassVar[int]
    CONSTANT_WORDS_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    WHOLES_FIELD_NUMBER: _ClassVar[int]
    ANNOTATIONS_FIELD_NUMBER: _ClassVar[int]
    opcode_names: _containers.RepeatedScalarFieldContainer[str]
    opcodes: int
    operands: _containers.RepeatedScalarFieldContainer[int]
    type_names: _containers.RepeatedScalarFieldContainer[str]
    constant_types: int
    constant_words: int
    segments: _containers.RepeatedCompositeFieldContainer[Segment]
    variables: _containers.RepeatedCompositeFieldContainer[Variable]
    arrays: _containers.RepeatedCompositeFieldContainer[Elements]
    origin: int
    wholes: Value
    annotations: Value
    def __init__(self, opcode_names: _Optional[_Iterable[str]] = ..., opcodes: _Optional[int] = ..., operands: _Optional[_Iterable[int]] = ..., type_names: _Optional[_Iterable[str]] = ..., constant_types: _Optional[int] = ..., constant_words: _Optional[int] = ..., segments: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ..., variables: _Optional[_Iterable[_Union[Variable, _Mapping]]] = ..., arrays: _Optional[_Iterable[_Union[Elements, _Mapping]]] = ..., origin: _Optional[int] = ..., wholes: _Optional[_Union[Value, _Mapping]] = ..., annotations: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Numbers(_message.Message):
    __slots__ = ("array", "start", "step", "count")
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    array: int
    start: int
    step: int
    count: int
    def __init__(self, array: _Optional[int] = ..., start: _Optional[int] = ..., step: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("stem", "shape", "firsts", "run", "suffix")
    STEM_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    FIRSTS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    SUFFIX_FIELD_NUMBER: _ClassVar[int]
    stem: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    firsts: Numbers
    run: int
    suffix: str
    def __init__(self, stem: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., firsts: _Optional[_Union[Numbers, _Mapping]] = ..., run: _Optional[int] = ..., suffix: _Optional[str] = ...) -> None: ...

class Variable(_message.Message):
    __slots__ = ("name", "kind", "shape", "rows", "dtype", "default", "fixed", "is_written")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_FIELD_NUMBER: _ClassVar[int]
    FIXED_FIELD_NUMBER: _ClassVar[int]
    IS_WRITTEN_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    rows: Numbers
    dtype: str
    default: Value
    fixed: Value
    is_written: bool
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., rows: _Optional[_Union[Numbers, _Mapping]] = ..., dtype: _Optional[str] = ..., default: _Optional[_Union[Value, _Mapping]] = ..., fixed: _Optional[_Union[Value, _Mapping]] = ..., is_written: _Optional[bool] = ...) -> None: ...

class Elements(_message.Message):
    __slots__ = ("name", "shape", "references", "has_coordinates")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    REFERENCES_FIELD_NUMBER: _ClassVar[int]
    HAS_COORDINATES_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    references: Numbers
    has_coordinates: bool
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., references: _Optional[_Union[Numbers, _Mapping]] = ..., has_coordinates: _Optional[bool] = ...) -> None: ...
