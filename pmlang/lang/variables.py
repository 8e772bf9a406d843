"""Variables, and writes to them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from pmlang import lang
from pmlang.errors import DTypeError, GraphError, MissingValueError, ShapeError, advice
from pmlang.ir.dtypes import DType, dtype_named, is_numeric
from pmlang.lang.expressions import (
    HostObject,
    as_subscripts,
    domain_of,
    index,
    index_op,
    is_scalar_access,
    operation,
    same_subscripts,
)
from pmlang.lang.node import (
    Node,
    Shape,
    Size,
    as_position,
    as_shape,
    enclosing_graph,
    is_concrete,
    show_shape,
    whole_number,
)
from pmlang.lang.scope import SCOPE, is_users_call, refuse_misspelt, unlisted, user_source
from pmlang.lang.sizes import slice_ends, without_ellipsis

_SETTINGS = ("name", "shape", "dtype", "default", "init_value")
# How the values of `y[s] OP= v` fold where several land on one element.
AUGMENTED_FOLDS = {"add": "add", "sub": "add", "mul": "mul"}


def as_dtype(dtype: Any) -> DType:
    try:
        parsed = dtype_named(dtype)
    except (TypeError, ValueError, SyntaxError):
        parsed = None
    if parsed is None or not is_numeric(parsed) or dtype is None:
        raise DTypeError(f"{dtype!r} is not an element type, such as 'float32' or 'int64'", user_source())
    return parsed.newbyteorder("=")


class placeholder(HostObject):
    """A read-only value that is given when the graph is called. Other variables derive from it."""

    _unknown_shape = (1,)
    kind: ClassVar[str] = "placeholder"
    modifier: ClassVar[str] = "declaration"

    def __init__(
        self,
        name: str | None = None,
        type_modifier: str | None = None,
        default: Any = None,
        shape: Any = None,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        refuse_misspelt(self.kind, kwargs.keys() - {*_SETTINGS, "write_count"}, _SETTINGS)
        root = name or self.kind
        described = {"root_name": root, "uid": root, "layout": "nchw", "default": default}
        described["type_modifier"] = type_modifier or self.modifier
        if dtype is not None:
            described["dtype"] = as_dtype(dtype).name
        super().__init__(name=name, shape=shape, op_name=self.kind, **(described | kwargs))

    @property
    def holds_any_object(self) -> bool:
        return self.kind in ("placeholder", "parameter") and not self.dims

    @property
    def type_modifier(self) -> str:
        return self.kwargs["type_modifier"]

    @property
    def default(self) -> Any:
        """The value when none is fed, or None."""
        return self.kwargs.get("default")

    def missing_error(self, sized: str | None = None) -> MissingValueError:
        """`sized` has it as a size. Importers may give a reason in `kwargs["unavailable"]`."""
        reason = self.kwargs.get("unavailable", "none is given")
        if self.kind == "parameter" and "unavailable" in self.kwargs:  # the advice is for whoever asks now
            how = advice(f"shapes={{'{self.name}': N}}", f"--shape {self.name}=N")
            reason = f"it is a dimension, so feed an array that has it, or set it with {how}"
        reason += f" (the shape of '{sized}' would give it)" if sized is not None else ""
        return MissingValueError(f"'{self.name}' needs a value, and {reason}", self.source)

    @property
    def fixed(self) -> Any:
        """The value that `NormalizeGraph` built into sizes and subscripts, or None."""
        return self.kwargs.get("fixed")

    @property
    def dtype(self) -> DType | None:
        """The declared element type. Without one, the type follows the data."""
        return dtype_named(self.kwargs["dtype"]) if "dtype" in self.kwargs else None


class parameter(placeholder):
    """A scalar: a size, or a setting such as a learning rate."""

    kind, modifier = "parameter", "param"

    def __init__(self, name: str | None = None, default: Any = None, **kwargs: Any) -> None:
        if isinstance(default, list | tuple | range) or (isinstance(default, np.ndarray) and default.ndim):
            message = f"the parameter '{name}' is a scalar, so its default can't be a sequence"
            raise DTypeError(message, user_source())
        super().__init__(name, default=default, **kwargs)


class input(placeholder):
    """Read-only data."""

    kind = modifier = "input"

    def __init__(self, name: str | None = None, shape: Any = None, **kwargs: Any) -> None:
        super().__init__(name, shape=shape, **kwargs)

    def write(self, value: Any) -> None:
        self[()] = value  # refuses, in the user's terms


class Writable(placeholder):
    """A variable that is assigned to. Each assignment makes a new version, which later reads see."""

    def __init__(self, name: str | None = None, shape: Any = None, **kwargs: Any) -> None:
        self.writes: list[write] = []
        kwargs["write_count"] = 0
        super().__init__(name, shape=shape, **kwargs)

    @property
    def latest(self) -> Node:
        return self.writes[-1] if self.writes else self

    @property
    def write_count(self) -> int:
        return len(self.writes)

    def __setitem__(self, key: Any, value: Any) -> None:
        parts = key if isinstance(key, tuple) else (key,)
        if any(type(part) is slice or part is Ellipsis for part in parts):
            write(value, _sliced(self, parts), self).kwargs["sliced"] = True
            return
        subscripts = as_subscripts(self, key)
        if not _updates(value, self, subscripts):
            write(value, subscripts, self)
        elif value.op in AUGMENTED_FOLDS and not _lands_once(subscripts, value):
            value._withdraw()
            write(value.args[1], subscripts, self, AUGMENTED_FOLDS[value.op], augmented=value.op)
        else:
            write(value, subscripts, self, augmented=value.op)

    def _augmented(self, op: str, other: Any) -> Node:
        if op in AUGMENTED_FOLDS and domain_of([other]) and not self.dims:
            self.set_shape(())
            write(other, (), self, AUGMENTED_FOLDS[op], augmented=op)
        elif domain_of([other]):
            message = f"'{self.name}' is updated whole, by a value that has indices"
            raise GraphError(f"{message}; give it subscripts too, or reduce the value", user_source())
        else:
            write(operation(op, (self, other)), (), self, augmented=op)
        return self

    def write(self, value: Any) -> None:
        """Replace the whole value."""
        write(value, (), self)


def _sliced(target: Writable, parts: Sequence[Any]) -> list[Any]:
    """The subscripts that a key with slices stands for, by NumPy's rules."""
    if domain_of(parts):
        raise GraphError(f"'{target.name}' is given both slices and indices; use one kind", user_source())
    given = [part for part in parts if part is not Ellipsis]
    if not target.dims and not given:
        return []
    if len(given) > len(target.dims) or len(parts) > len(given) + 1:
        message = f"'{target.name}' has shape {show_shape(target.dims)}, which these slices don't fit"
        raise ShapeError(message, user_source())
    return list(map(_subscript_for, without_ellipsis(parts, len(target.dims)), target.dims))


def _subscript_for(part: Any, size: Size) -> Any:
    if type(part) is not slice:
        return size + part if type(part) is int and part < 0 else part
    step = 1 if part.step is None else whole_number(part.step)
    if not isinstance(step, int) or not step:
        raise GraphError("the step of a slice that is written must be a number other than 0", user_source())
    ends = as_position(part.start), as_position(part.stop)
    # An end that changes with a loop's trips is taken as it is, so that it stays affine.
    moving = [bool(lang.loops.Variation().of(end)) for end in ends]
    start, stop = (None if moves else end for end, moves in zip(ends, moving))
    start, stop = (
        end if moves else placed
        for end, moves, placed in zip(ends, moving, slice_ends(start, stop, step, size))
    )
    return index(start, stop - (1 if step > 0 else -1), step)


def _updates(value: Any, target: Writable, subscripts: Sequence[Any]) -> bool:
    """Whether `target[subscripts] = value` is the last step of `target[subscripts] OP= ...`."""
    if not isinstance(value, Node) or not value._is_augmented:
        return False
    array, read_at = value.args[0].args
    return array is target.latest and same_subscripts(read_at, subscripts)


def _lands_once(subscripts: Sequence[Any], update: Node) -> bool:
    """Whether it is evident, whatever the sizes, that no two values of an update land on one element."""
    if update.args[0].kwargs.get("ignored") and domain_of(subscripts):
        return False
    return set(update.domain) <= set(map(_shifted_index, subscripts))


def _shifted_index(subscript: Any) -> Any:
    """The index from which a subscript differs only by a stride and an offset, if there is one."""
    while isinstance(subscript, index_op) and subscript.op in ("add", "sub", "neg", "mul"):
        varying = [operand for operand in subscript.args if domain_of([operand])]
        has_stride = any(type(operand) is int and operand for operand in subscript.args)
        if len(varying) > 1 or (subscript.op == "mul" and not has_stride):
            break
        subscript = varying[0]
    return subscript


class state(Writable):
    """Read and written, and carried by the caller from one call to the next."""

    kind = modifier = "state"

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        second = args[1] if len(args) == 2 and "shape" not in kwargs else None
        is_shape = isinstance(second, tuple) and all(isinstance(extent, int | Node) for extent in second)
        if is_shape or isinstance(second, Node) or (type(second) is int and second > 1 and is_users_call()):
            message = (
                f"a state's second argument is its init_value; for '{args[0]}', write shape= or init_value="
            )
            raise GraphError(message, user_source())
        return super().__new__(cls)

    def __init__(
        self, name: str | None = None, init_value: Any = None, shape: Any = None, **kwargs: Any
    ) -> None:
        if init_value is not None:
            init_value = kwargs["init_value"] = lang.feeds.as_array(init_value, name or self.kind)
            declared = as_shape(init_value.shape if shape is None else shape, name or self.kind)
            if is_concrete(declared) and (declared or (1,)) != (init_value.shape or (1,)):
                message = (
                    f"'{name}' has shape {show_shape(declared)}, but its init_value has {init_value.shape}"
                )
                raise ShapeError(message, user_source())
            shape = declared
        super().__init__(name, shape, **kwargs)

    @property
    def init_value(self) -> Any:
        return self.kwargs.get("init_value")

    @init_value.setter
    def init_value(self, value: Any) -> None:
        self.kwargs["init_value"] = lang.feeds.as_array(value, self.name)

    @property
    def default(self) -> Any:
        return super().default if self.init_value is None else self.init_value


class output(Writable):
    """A result. Without a shape, it takes the one that its first write or a template gives it."""

    kind = modifier = "output"


class temp(Writable):
    """Scratch space, initially zero."""

    kind = modifier = "temp"


class variable(HostObject):
    """A constant sequence."""

    def __init__(self, value: Any, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(value, name=name, op_name="variable", **kwargs)
        self._shape = self._shape or _sequence_shape(value)

    @property
    def holds_any_object(self) -> bool:
        return True

    def __reversed__(self) -> Node:
        return self[::-1]


def _sequence_shape(value: Any) -> Shape:
    if isinstance(value, np.ndarray):
        return value.shape
    if isinstance(value, list | tuple) and any(isinstance(item, list | tuple | np.ndarray) for item in value):
        return np.array(value, dtype=object).shape
    return (len(value),) if hasattr(value, "__len__") else ()


class write(Node):
    """One version of a variable. Its args are the source, the subscripts and the version before.

    With `combine`, values are folded into the old ones. `augmented` is the operator of `OP=`, whose
    source is the right-hand side if they are folded, and otherwise the whole operation.
    """

    _follows_loops = True

    def __init__(
        self,
        source: Any,
        key: Any,
        target: Writable,
        combine: str | None = None,
        augmented: str | None = None,
    ) -> None:
        if not isinstance(target, Writable):
            target[key] = source  # refuses, in the target's terms
        if not target.has_shape and not isinstance(target, state):
            _take_shape(target, source, as_subscripts(target, key))
        subscripts = as_subscripts(target, key)
        if is_scalar_access(target, subscripts) and not combine:
            subscripts = []
        covered = domain_of(subscripts)
        if subscripts and not combine and (free := [i for i in domain_of([source]) if i not in set(covered)]):
            message = f"the value written to '{target.name}' depends on the index '{free[0].name}'"
            raise GraphError(
                f"{message}, which isn't among the subscripts; is a reduction missing?", user_source()
            )
        self.variable = target
        settings = {"alias": target.name, "combine": combine, "augmented": augmented}
        attributes = {key: value for key, value in settings.items() if value is not None}
        graph = enclosing_graph([target, source])
        super().__init__(source, subscripts, target, op_name="write", graph=graph, **attributes)  # type: ignore[arg-type]
        target.writes.append(self)
        target.kwargs["write_count"] = len(target.writes)

    def _default_name(self) -> str:
        return f"{self.variable.name}{len(self.variable.writes)}"

    @property
    def dims(self) -> Shape:
        return self.variable.dims

    @property
    def has_shape(self) -> bool:
        return True


def _take_shape(target: Writable, source: Any, subscripts: Sequence[Any]) -> None:
    if not all(
        _has_fixed_bounds(subscript) if isinstance(subscript, Node) else subscript == 0
        for subscript in subscripts
    ):
        access = lang.printer.access_text(target, subscripts)
        raise ShapeError(
            f"{access} doesn't tell how large '{target.name}' is; give it a shape=", user_source()
        )
    if domain_of(subscripts):
        with unlisted():
            target.set_shape(
                [_reach(subscript) if isinstance(subscript, index) else 1 for subscript in subscripts]
            )
    elif not subscripts and (shape := source.dims if isinstance(source, Node) else np.shape(source)):
        target.set_shape(shape)


def _has_fixed_bounds(subscript: Node) -> bool:
    if not isinstance(subscript, index) or len(subscript.domain) > 1:
        return False
    return not (SCOPE.loops and lang.loops.Variation().of(subscript))


def _reach(i: index) -> Size:
    """The length of the shortest axis that an index fits."""
    if (i.lbound, i.stride) == (0, 1):
        return i.extent
    return (i.lbound if isinstance(i.stride, int) and i.stride < 0 else i.ubound) + 1


def scatter_add(target: Writable, subscripts: Sequence[Any], value: Any) -> write:
    """Add `value` to `target[subscripts]` for every value of their indices. Repeated positions add up."""
    return write(value, subscripts, target, combine="add")
