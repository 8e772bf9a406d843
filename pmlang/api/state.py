"""The values that an executable is fed, and those that it carries from one call to the next."""

from __future__ import annotations

import operator
import os
import threading
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from pmlang.backends.planning.device import Device, DeviceArray, Feed, HostArray
from pmlang.errors import FeedError, GraphError, UnknownNameError
from pmlang.ir import Tensor
from pmlang.ir.dtypes import (
    Array,
    Sealed,
    aligned_array,
    is_float,
    is_numeric,
    is_python_number,
    python_dtype,
    require_64_bits,
)
from pmlang.ir.sizes import is_open
from pmlang.lang.binding import descendants
from pmlang.lang.feeds import as_array, on_host
from pmlang.lang.meaning.elaboration import Elaboration
from pmlang.lang.node import Node, map_nodes
from pmlang.lang.variables import placeholder, state

_ARRAYS = (np.ndarray, DeviceArray)  # a union would be built again on each call
_SHAPED = (*_ARRAYS, np.generic)

_DEFAULTS = ("default", "init_value")


def type_of(value: Any) -> Any:
    if type(value) is not np.ndarray and is_python_number(value):
        return python_dtype(value)
    return (value.shape, value.dtype) if isinstance(value, _SHAPED) else type(value)


def content_of(value: Any) -> Hashable:
    return np.asarray(value).tobytes() if isinstance(value, _ARRAYS) else repr(value)


def fitted(value: Any, tensor: Tensor, device: Device) -> Feed:
    """A value as the runner takes it."""
    is_usable = type(value) is np.ndarray or (isinstance(value, DeviceArray) and value.device is device)
    is_typed = is_usable and value.dtype == tensor.dtype
    if is_typed and (value.shape == tensor.shape or is_open(tensor.size)):  # its shape gave those sizes
        return value
    if type(value) in (int, float) and not tensor.shape and tensor.dtype is python_dtype(value):
        require_64_bits(value)
        return np.array(value, tensor.dtype)
    return on_host(value, tensor)


def merged(feeds: Mapping[Any, Any] | None, named: Mapping[str, Any]) -> Mapping[Any, Any]:
    if feeds is None or (not named and type(feeds) is dict):
        return feeds or named
    if not isinstance(feeds, Mapping):
        raise FeedError(
            f"feeds are given by name, as in exe(x=a) or exe({{'x': a}}), not as {type(feeds).__name__}"
        )
    for name in named:
        if name in feeds:
            raise FeedError(f"'{name}' is given a value twice")
    return {**feeds, **named}


def as_feed(value: Any, key: Any) -> Any:
    """Sequences and other libraries' arrays become NumPy's. Other objects stay, for host-only nodes."""
    if isinstance(value, _ARRAYS) or not (isinstance(value, list | tuple) or hasattr(value, "__array__")):
        return value
    return as_array(value, getattr(key, "name", key))


class Snapshot:
    """A graph as it was compiled, though each new set of shapes reads it again.

    It has its own copy of each variable's default. Other edits can't be undone, only noticed.
    """

    def __init__(self, graph: Node) -> None:
        self.graph = graph
        self._parts = {node: _parts(node) for node in descendants(graph)}
        self.defaults: dict[Node, Any] = {
            node: _unchanging(node.default)
            for node in self._parts
            if isinstance(node, placeholder) and node.default is not None
        }
        self._constants = [
            (node, array, _unchanging(array))
            for node, parts in self._parts.items()
            for array in _arrays(parts)
        ]

    @property
    def nodes(self) -> list[Node]:
        return list(self._parts)

    def require_unedited(self) -> None:
        """Nodes may have been added, so long as they change nothing that was there and write no state."""
        present = dict.fromkeys(descendants(self.graph))
        edited = [node for node in self._parts if node not in present or not self._is_same(node)]
        edited += [
            node for node in present if node not in self._parts and isinstance(node, state) and node.writes
        ]
        edited += [
            node for node, now, then in self._constants if now is not then and now.tobytes() != then.tobytes()
        ]
        if edited:
            raise GraphError(
                f"'{edited[0].name}' has changed since '{self.graph.name}' was compiled; compile it again",
                edited[0].latest.source,
            )

    def _is_same(self, node: Node) -> bool:
        if isinstance(node, placeholder) and _outline(node.default) != _outline(self.defaults.get(node)):
            return False
        now, then = _parts(node), self._parts[node]
        return len(now) == len(then) and all(map(operator.is_, now, then))


def _parts(node: Node) -> list[Any]:
    settings = [value for key, value in node.kwargs.items() if key not in _DEFAULTS]
    return [node._name, node._shape, node.latest, *node.args, *settings]


def _arrays(parts: list[Any]) -> list[Any]:
    found: list[Any] = []
    map_nodes(found.append, parts, np.ndarray)
    return found


def _outline(value: Any) -> Any:
    """What binding reads of a default: of an array its type, and of a number, which may be a size, all."""
    return (value.shape, value.dtype) if isinstance(value, np.ndarray) else repr(value)


def _unchanging(value: Any) -> Any:
    """A copy of an array, unless its memory never changes, as with those read from a model's file."""
    owner = value
    while isinstance(owner, np.ndarray) and not isinstance(owner, Sealed):
        owner = owner.base
    if not isinstance(value, np.ndarray) or isinstance(owner, bytes | Sealed):
        return value
    # Fresh zeros, such as an optimiser's state, take no memory until they are written.
    is_blank = is_float(value.dtype) and not value.any() and not np.signbit(value).any()
    if is_blank or not is_numeric(value.dtype):
        return aligned_array(value.shape, value.dtype, np.zeros) if is_blank else value.copy()
    copy = aligned_array(value.shape, value.dtype)
    copy[...] = value
    return copy


_LIVING: weakref.WeakValueDictionary[int, State] = weakref.WeakValueDictionary()  # a Mapping has no hash


class State(Mapping[str, Array]):
    """The current value of each state, read from the device on request. Assigning replaces one."""

    def __init__(self, graph: Node) -> None:
        self.snapshot = Snapshot(graph)
        self.lock = threading.RLock()  # held throughout a call
        self.held: dict[str, Any] = {}  # those that were fed or written; the rest have their init_value
        self.held_types: dict[str, Hashable] = {}
        self.lent: Collection[str] = ()  # those that are the caller's own arrays, while a call is prepared
        self.version = 0  # changes with anything but the values that calls write
        self.weights_version = 0  # changes when a state that the graph never writes is replaced
        _LIVING[id(self)] = self

    @cached_property
    def _variables(self) -> dict[str, state]:
        path = Elaboration(self.snapshot.graph, {}).path
        return {path(node): node for node in self.snapshot.nodes if isinstance(node, state)}

    @cached_property
    def names(self) -> dict[Node, str]:
        return {node: name for name, node in self._variables.items()}

    @cached_property
    def initial(self) -> dict[str, Array]:
        """The arrays from which the written states start."""
        defaults = (
            (name, self.snapshot.defaults.get(node)) for name, node in self._variables.items() if node.writes
        )
        return {name: value for name, value in defaults if isinstance(value, np.ndarray)}

    def _replace(self, name: str, value: Any) -> None:
        is_copied = isinstance(value, np.ndarray) and name not in self.lent
        self.held[name] = np.array(as_array(value, name)) if is_copied else value
        self.held_types[name] = type_of(value)
        if name not in self.lent:
            self.version += 1
            self.weights_version += not self._variables[name].writes

    @contextmanager
    def fed(self, values: Mapping[str, Any]) -> Iterator[None]:
        """While a call is prepared, some states have the values that it feeds.

        Weights keep them unless the call is refused. Those that it writes wait for its results.
        """
        held, types = (dict(self.held), dict(self.held_types)) if values else ({}, {})
        restored = self.lent = {name for name in values if self._variables[name].writes}
        try:
            for name, value in values.items():
                self._replace(name, as_array(value, name) if isinstance(value, np.ndarray) else value)
            yield
        except BaseException:
            restored = set(values)
            self.weights_version += 1
            raise
        finally:
            self.lent = ()
            for name in restored:
                for table, before in (self.held, held), (self.held_types, types):
                    if name in before:
                        table[name] = before[name]
                    else:
                        table.pop(name, None)

    def placed(self, name: str, values: Array, device: Device) -> DeviceArray:
        """Hold a written state on a device. On the host, it takes over the snapshot's copy of its start."""
        start = self.initial.get(name)
        is_own = start is not None and start.flags.writeable and np.may_share_memory(start, values)
        array = (
            HostArray(device, values)
            if device.is_host and is_own and name not in self.held
            else device.put(values)
        )
        if isinstance(array, HostArray):
            array.is_private = True
        self.held[name] = array
        return array

    def advance(self, written: Mapping[str, DeviceArray], typed: Collection[str]) -> None:
        """Keep the states that a run wrote. Only those that are `typed` may have changed their types."""
        self.held.update(written)
        for name in typed:
            if self.held_types.get(name) != (kind := (written[name].shape, written[name].dtype)):
                self.held_types[name] = kind
                self.version += 1

    def __getitem__(self, name: str) -> Array:
        with self.lock:
            value = self.held.get(name, self.snapshot.defaults.get(self._variable(name)))
            if value is None:
                raise UnknownNameError(
                    f"the state '{name}' has no value yet: it has no init_value and wasn't fed"
                )
            return value.numpy() if isinstance(value, DeviceArray) else np.array(value)

    def __setitem__(self, name: str, value: Any) -> None:
        self._variable(name)
        with self.lock:
            self._replace(name, as_feed(value, name))

    def _variable(self, name: str) -> state:
        if name not in self._variables:
            raise UnknownNameError.among(name, self._variables, "the graph has no state")
        return self._variables[name]

    def __contains__(self, name: object) -> bool:
        return name in self.held or self._variables.get(str(name)) in self.snapshot.defaults

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._variables if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _renew_locks() -> None:
    """A forked child lacks the thread that may have been holding one."""
    for living in _LIVING.values():
        living.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
