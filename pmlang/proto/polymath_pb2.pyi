from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Node(_message.Message):
    __slots__ = ("children", "name", "op_name", "shape", "args", "kwargs", "python_class", "id", "parent_id")
    class Extent(_message.Message):
        __slots__ = ("number", "node")
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        NODE_FIELD_NUMBER: _ClassVar[int]
        number: int
        node: str
        def __init__(self, number: _Optional[int] = ..., node: _Optional[str] = ...) -> None: ...
    class KwargsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OP_NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    KWARGS_FIELD_NUMBER: _ClassVar[int]
    PYTHON_CLASS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_ID_FIELD_NUMBER: _ClassVar[int]
    children: _containers.RepeatedCompositeFieldContainer[Node]
    name: str
    op_name: str
    shape: _containers.RepeatedCompositeFieldContainer[Node.Extent]
    args: _containers.RepeatedCompositeFieldContainer[Attribute]
    kwargs: _containers.MessageMap[str, Attribute]
    python_class: str
    id: int
    parent_id: int
    def __init__(self, children: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., name: _Optional[str] = ..., op_name: _Optional[str] = ..., shape: _Optional[_Iterable[_Union[Node.Extent, _Mapping]]] = ..., args: _Optional[_Iterable[_Union[Attribute, _Mapping]]] = ..., kwargs: _Optional[_Mapping[str, Attribute]] = ..., python_class: _Optional[str] = ..., id: _Optional[int] = ..., parent_id: _Optional[int] = ...) -> None: ...

class Attribute(_message.Message):
    __slots__ = ("integer", "text", "real", "array", "domain", "integers", "texts", "reals", "arrays", "mapping", "type")
    class MappingEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    DOMAIN_FIELD_NUMBER: _ClassVar[int]
    INTEGERS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    REALS_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    MAPPING_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    integer: int
    text: bytes
    real: float
    array: Npy
    domain: Domain
    integers: _containers.RepeatedScalarFieldContainer[int]
    texts: _containers.RepeatedScalarFieldContainer[bytes]
    reals: _containers.RepeatedScalarFieldContainer[float]
    arrays: _containers.RepeatedCompositeFieldContainer[Npy]
    mapping: _containers.MessageMap[str, Attribute]
    type: int
    def __init__(self, integer: _Optional[int] = ..., text: _Optional[bytes] = ..., real: _Optional[float] = ..., array: _Optional[_Union[Npy, _Mapping]] = ..., domain: _Optional[_Union[Domain, _Mapping]] = ..., integers: _Optional[_Iterable[int]] = ..., texts: _Optional[_Iterable[bytes]] = ..., reals: _Optional[_Iterable[float]] = ..., arrays: _Optional[_Iterable[_Union[Npy, _Mapping]]] = ..., mapping: _Optional[_Mapping[str, Attribute]] = ..., type: _Optional[int] = ...) -> None: ...

class Domain(_message.Message):
    __slots__ = ("indices",)
    INDICES_FIELD_NUMBER: _ClassVar[int]
    indices: _containers.RepeatedCompositeFieldContainer[Attribute]
    def __init__(self, indices: _Optional[_Iterable[_Union[Attribute, _Mapping]]] = ...) -> None: ...

class Npy(_message.Message):
    __slots__ = ("contents",)
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    contents: bytes
    def __init__(self, contents: _Optional[bytes] = ...) -> None: ...
