"""A small trainer: shuffled batches, a loss history, and checkpoints that resume exactly."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from pmlang.api.executable import compile
from pmlang.backends.planning.device import Device
from pmlang.errors import FeedError, FileFormatError, GraphError, ShapeError
from pmlang.files import PathLike, write_atomically
from pmlang.ir.dtypes import Array
from pmlang.lang import Node, input, output, state
from pmlang.lang.binding import descendants
from pmlang.lang.feeds import as_array, find
from pmlang.lang.node import require_graph
from pmlang.lang.structure import copy_graph
from pmlang.passes.grad import name_in
from pmlang.progress import counting
from pmlang.safetensors_file import parse_safetensors

_DEFAULT_BATCH = 32
_HISTORY, _CURSOR = "trainer:history", "trainer:cursor"


class Trainer:
    """Runs a graph in which each call is a step of training, such as `create_training_graph` makes.

    `history` holds each step's loss. The order of samples depends only on `seed` and the epoch.
    """

    def __init__(
        self,
        graph: Node,
        target: str | Device = "auto",
        seed: int = 0,
        loss: str = "loss",
        fast_math: bool = False,
    ) -> None:
        require_graph(graph, "Trainer")
        if loss not in graph.nodes:
            message = f"the graph '{graph.name}' has no '{loss}'"
            raise GraphError(f"{message}; make a step of training from it with pm.create_training_graph")
        self.executable = compile(graph, [loss], target, fast_math=fast_math)
        self.seed = seed
        self.history: list[float] = []
        self.epoch = 0
        self._done = 0  # the samples of this epoch that have been used
        self._graph, self._loss = graph, loss

    def step(self, batch: Mapping[str, Any]) -> float:
        """Train on one batch, and return its loss before the update."""
        self.history.append(self.executable(batch)[self._loss].item())
        return self.history[-1]

    def fit(
        self,
        data: Mapping[str, Any],
        epochs: int = 1,
        batch_size: int | None = None,
        after_step: Callable[[Trainer], Any] | None = None,
        after_epoch: Callable[[Trainer], Any] | None = None,
    ) -> list[float]:
        """Train until `epochs` epochs are done in all, on arrays whose first axis counts samples.

        If the graph fixes the batch size, each epoch leaves out the few samples that don't fill a batch.
        Returns the mean loss of each epoch that this call worked on.
        """
        arrays = self._samples(data)
        batch_size, samples, used = self._batching(arrays, batch_size)
        means = []
        with counting("Training") as report:
            while self.epoch < epochs:
                order = np.random.default_rng([self.seed, self.epoch]).permutation(samples)
                losses = []
                while self._done < used:
                    chosen = order[self._done : min(self._done + batch_size, used)]
                    losses.append(self.step({name: values[chosen] for name, values in arrays.items()}))
                    self._done += len(chosen)
                    status = f"Epoch {self.epoch + 1}, loss {losses[-1]:.4f}"
                    report(self.epoch * used + self._done, epochs * used, status)
                    if after_step:
                        after_step(self)
                self.epoch, self._done = self.epoch + 1, 0
                means += [float(np.mean(losses))] if losses else []
                if after_epoch:
                    after_epoch(self)
        return means

    def _samples(self, data: Mapping[str, Any]) -> dict[str, Array]:
        nodes = self._graph.nodes.items()
        needed = [name for name, node in nodes if isinstance(node, input) and node.default is None]
        if not isinstance(data, Mapping):
            raise FeedError(f"fit takes arrays by name ({', '.join(needed)}), not a {type(data).__name__}")
        missing = [name for name in needed if name not in data]
        for name in data if missing else ():
            if isinstance(find(self._graph, name), output):
                raise FeedError(f"'{name}' is a result of the graph; is that array its '{missing[0]}'?")
        return {name: as_array(values, name) for name, values in data.items()}

    def _batching(self, arrays: Mapping[str, Array], batch_size: int | None) -> tuple[int, int, int]:
        """The size of a batch, the number of samples, and how many of them an epoch uses."""
        lengths = {name: len(values) if values.ndim else 0 for name, values in arrays.items()}
        if len(set(lengths.values())) != 1:
            raise ShapeError(f"each array must have the same number of samples, but they have {lengths}")
        samples = next(iter(lengths.values()))
        declared = [
            size for name in arrays for size in find(self._graph, name).dims[:1] if isinstance(size, int)
        ]
        if batch_size is None:
            batch_size = declared[0] if declared else _DEFAULT_BATCH
        used = samples - samples % batch_size if declared and batch_size > 0 else samples
        if batch_size < 1 or not used:
            raise FeedError(f"{samples} samples can't be trained on in batches of {batch_size}")
        return batch_size, samples, used

    def trained(self, model: Node) -> Node:
        """A copy of a model in which the states start from their present values."""
        copy = copy_graph(model)
        for node in descendants(copy):
            if isinstance(node, state) and (name := name_in(copy, node)) in self.executable.state:
                node.init_value = self.executable.state[name]
        return copy

    def save(self, path: PathLike) -> None:
        """Write every state by its name, the optimiser's too, and the trainer's place, as safetensors."""
        arrays = {name: np.asarray(values, order="C") for name, values in self.executable.state.items()}
        arrays[_HISTORY] = np.array(self.history, np.float64)
        arrays[_CURSOR] = np.array([self.seed, self.epoch, self._done], np.uint64)
        write_atomically(path, safetensors.numpy.save(arrays))

    def load(self, path: PathLike) -> None:
        """Carry on from a checkpoint of the same graph. If it doesn't fit, nothing changes."""
        try:
            arrays = parse_safetensors(Path(path).read_bytes())
            history, (seed, epoch, done) = arrays.pop(_HISTORY).tolist(), arrays.pop(_CURSOR).tolist()
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise FileFormatError(f"{path} is not a trainer's checkpoint: {error}") from None
        states = {
            name_in(self._graph, node): node for node in descendants(self._graph) if isinstance(node, state)
        }
        constants = {
            name for name, node in states.items() if not (node.writes or node.kwargs.get("trainable", True))
        }
        for name in sorted(arrays.keys() | (set(self.executable.state) - constants)):
            if name not in arrays or name not in states:
                owner = "the checkpoint" if name in arrays else "the graph"
                raise FileFormatError(f"{path} is from another graph: only {owner} has the state '{name}'")
            start = states[name].default
            if start is not None and (np.shape(start) or (1,)) != (arrays[name].shape or (1,)):
                shapes = f"{arrays[name].shape}, and the graph needs {np.shape(start)}"
                raise FileFormatError(f"in {path}, '{name}' has shape {shapes}")
        for name, values in arrays.items():
            self.executable.state[name] = values
        self.history, self.seed, self.epoch, self._done = history, seed, epoch, done
