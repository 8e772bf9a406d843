"""The values that an executable carries from one call to the next."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from pmlang.api.feed_values import as_feed, type_of
from pmlang.api.snapshot import Snapshot
from pmlang.backends.planning.device import DeviceArray
from pmlang.errors import UnknownNameError
from pmlang.ir.dtypes import Array
from pmlang.lang.feeds import as_array
from pmlang.lang.meaning.elaboration import Elaboration
from pmlang.lang.node import Node
from pmlang.lang.variables import state

_LIVING: weakref.WeakValueDictionary[int, State] = weakref.WeakValueDictionary()  # a Mapping has no hash


class State(Mapping[str, Array]):
    """The current value of each state, read from the device on request. Assigning replaces one."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.lock = threading.RLock()  # held throughout a call
        self.held: dict[str, Any] = {}  # those that were fed or written; the rest have their init_value
        self.lent: dict[str, Array] = {}  # the caller's own arrays, which the call in hand reads and replaces
        self.held_types: dict[str, Hashable] = {}
        self.weights_version = 0  # changes when a state that the graph never writes is replaced
        _LIVING[id(self)] = self

    @cached_property
    def _variables(self) -> dict[str, state]:
        path = Elaboration(self._snapshot.graph, {}).path
        return {path(node): node for node in self._snapshot.nodes if isinstance(node, state)}

    @cached_property
    def names(self) -> dict[Node, str]:
        return {node: name for name, node in self._variables.items()}

    @cached_property
    def initial(self) -> dict[str, Array]:
        """The arrays from which the written states start."""
        defaults = (
            (name, self._snapshot.defaults.get(node)) for name, node in self._variables.items() if node.writes
        )
        return {name: value for name, value in defaults if isinstance(value, np.ndarray)}

    def __enter__(self) -> None:
        """For the length of a call."""
        self.lock.acquire()

    def __exit__(self, *error: object) -> None:
        try:
            while self.lent:  # one that is still held wasn't replaced by the call's result
                name, array = self.lent.popitem()
                if self.held.get(name) is array:
                    self.held[name] = array.copy()
        finally:
            self.lock.release()

    def replace(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            is_copied = isinstance(value, np.ndarray) and self.lent.get(name) is not value
            self.held[name] = np.array(as_array(value, name)) if is_copied else value
            self.held_types[name] = type_of(value)
            self.weights_version += not self._variables[name].writes

    @contextmanager
    def replaced_unless_refused(self, values: Mapping[str, Any]) -> Iterator[None]:
        """If the block raises, the old values return: one that doesn't fit mustn't displace one that did."""
        before = dict(self.held), dict(self.held_types)
        for name, value in values.items():
            if type(value) is np.ndarray and value.dtype.isnative and self._variables[name].writes:
                self.lent[name] = value
        try:
            self.replace(values)
            yield
        except BaseException:
            self.held, self.held_types = before
            self.weights_version += 1
            raise

    def __getitem__(self, name: str) -> Array:
        with self.lock:
            value = self.held.get(name, self._snapshot.defaults.get(self._variable(name)))
        if value is None:
            raise UnknownNameError(
                f"the state '{name}' has no value yet: it has no init_value and wasn't fed"
            )
        return value.numpy() if isinstance(value, DeviceArray) else np.array(value)

    def __setitem__(self, name: str, value: Any) -> None:
        self._variable(name)
        with self.lock:
            self.replace({name: as_feed(value, name)})

    def _variable(self, name: str) -> state:
        if name not in self._variables:
            raise UnknownNameError.among(name, self._variables, "the graph has no state")
        return self._variables[name]

    def __contains__(self, name: object) -> bool:
        return name in self.held or self._variables.get(str(name)) in self._snapshot.defaults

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
