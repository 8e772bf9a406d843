"""A training step beside eager PyTorch on the same device: time, and memory.

python benchmarks/training.py [--target cpu|gpu] [--only mlp|resnet18] [--batch N] [--one-thread] [--profile]

Each side runs in a process of its own, from the same weights and data, and the losses are compared.
Memory is how far the process's peak grew after the libraries were loaded; for a GPU it is host memory only.
"""

import argparse
import multiprocessing
import os
import resource
import time

import numpy as np

import pmlang as pm
from pmlang.api.targets import devices_for

SETTINGS = {"lr": 0.01, "momentum": 0.9}
CHECKED_STEPS = 3


class Formulas:
    """The layers in the language. Each weight is drawn when its layer is made."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def random(self, *shape):
        return self.weight(self.rng.standard_normal(shape, np.float32) * float(np.prod(shape[1:])) ** -0.5)

    def filled(self, size, value):
        return self.weight(np.full(size, value, np.float32))

    def weight(self, values):
        return pm.state(init_value=values)

    def call(self, template, *operands, **settings):
        template(*operands, out := pm.temp(), **settings)
        return out

    def linear(self, x, width):
        return self.call(pm.gemm, x, self.random(width, x.shape[1]), self.filled(width, 0), transB=True)

    def normalised_conv(self, x, width, kernel, stride):
        w = self.random(width, x.shape[1], kernel, kernel)
        x = self.call(pm.conv, x, w, stride=stride, pad=kernel // 2)
        scale, bias, mean, variance = (self.filled(width, value) for value in (1, 0, 0, 1))
        pm.batch_norm_training(
            x, scale, bias, mean, variance, out := pm.temp(), mean, variance, unbiased=True
        )
        return out

    def relu(self, x):
        return self.call(pm.relu, x)

    def max_pool(self, x):
        return self.call(pm.max_pool, x, kernel_size=3, stride=2, pad=1)

    def mean(self, x):
        return self.call(pm.reduce_mean, x, axes=(2, 3), keepdims=False)


class Modules(Formulas):
    """The same layers in PyTorch: made on the first pass through a model, and reused on later ones."""

    def __init__(self, torch, device):
        super().__init__()
        self.torch, self.functional, self.device = torch, torch.nn.functional, device
        self.layers, self.parameters, self.position = [], [], 0

    def weight(self, values):
        self.parameters.append(self.torch.from_numpy(values).to(self.device).requires_grad_())
        return self.parameters[-1]

    def next_layer(self, make):
        if self.position == len(self.layers):
            self.layers.append(make())
        self.position += 1
        return self.layers[self.position - 1]

    def linear(self, x, width):
        w, bias = self.next_layer(lambda: (self.random(width, x.shape[1]), self.filled(width, 0)))
        return self.functional.linear(x, w, bias)

    def normalised_conv(self, x, width, kernel, stride):
        def make():
            statistics = (
                self.torch.zeros(width, device=self.device),
                self.torch.ones(width, device=self.device),
            )
            w = self.random(width, x.shape[1], kernel, kernel)
            return w, *statistics, self.filled(width, 1), self.filled(width, 0)

        w, *vectors = self.next_layer(make)
        return self.functional.batch_norm(
            self.functional.conv2d(x, w, None, stride, kernel // 2), *vectors, True
        )

    def relu(self, x):
        return x.relu_()

    def max_pool(self, x):
        return self.functional.max_pool2d(x, 3, 2, 1)

    def mean(self, x):
        return x.mean((2, 3))


def mlp(layers, x):
    return layers.linear(layers.relu(layers.linear(x, 128)), 10)


def resnet18(layers, x):
    x = layers.max_pool(layers.relu(layers.normalised_conv(x, 64, 7, 2)))
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // x.shape[1]
        inner = layers.normalised_conv(layers.relu(layers.normalised_conv(x, width, 3, stride)), width, 3, 1)
        x = layers.relu(inner + (x if stride == 1 else layers.normalised_conv(x, width, 1, stride)))
    return layers.linear(layers.mean(x), 1000)


# model: (the shape of a batch, how many steps are timed)
MODELS = {mlp: ((32, 784), 2000), resnet18: ((8, 3, 224, 224), 5)}


def ours(model, x, labels, options):
    with pm.Node(name=model.__name__) as graph:
        pm.output("scores").write(model(Formulas(), pm.input("x", x.shape)))
    exe = pm.compile(pm.create_training_graph(graph, **SETTINGS), target=options.target)
    if options.profile:
        print(exe.profile(x=x, target=labels))
    return lambda: exe(x=x, target=labels)["loss"].item()


def theirs(model, x, labels, options):
    import torch

    torch.backends.cudnn.allow_tf32 = False
    device = "cuda" if options.target == "gpu" else "cpu"
    layers = Modules(torch, device)
    with torch.no_grad():
        model(layers, torch.from_numpy(x[:2]).to(device))
    optimiser = torch.optim.SGD(layers.parameters, **SETTINGS)

    def step():
        layers.position = 0
        optimiser.zero_grad()
        scores = model(layers, torch.from_numpy(x).to(device))
        loss = torch.nn.functional.cross_entropy(scores, torch.from_numpy(labels).to(device).long())
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def measure(side, model, options):
    """(the first losses, seconds to the first, the lower quartile of seconds a step, MiB)."""
    if side is theirs:
        import torch

        torch.optim.SGD([torch.zeros(1)])  # loads more of PyTorch, which isn't the step's memory
    else:
        devices_for(options.target)
    shape, steps = MODELS[model]
    clock = time.process_time if options.one_thread else time.perf_counter
    rng, batch = np.random.default_rng(1), options.batch or shape[0]
    x, labels = rng.standard_normal((batch, *shape[1:]), np.float32), rng.integers(0, 10, batch, np.int32)
    loaded, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, clock()
    step = side(model, x, labels, options)
    losses, first = [step()], clock() - start
    losses += [step() for _ in range(CHECKED_STEPS - 1)]
    times = []
    for _ in range(steps):
        start = clock()
        step()
        times.append(clock() - start)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - loaded
    return losses, first, float(np.percentile(times, 25)), grown / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--only", choices=[each.__name__ for each in MODELS])
    parser.add_argument("--batch", type=int)
    parser.add_argument(
        "--one-thread", action="store_true", help="count CPU time, which suits a busy machine"
    )
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    if options.one_thread:
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PMLANG_THREADS="1")
    print("| Model | pmlang, ms | PyTorch, ms | Speed-up | pmlang, MiB | PyTorch, MiB | First step, s |")
    print("|---|---|---|---|---|---|---|")
    for model in (each for each in MODELS if options.only in (None, each.__name__)):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            (losses, first, seconds, memory), (expected, _, peer_seconds, peer_memory) = (
                pool.apply(measure, (side, model, options)) for side in (ours, theirs)
            )
        np.testing.assert_allclose(losses, expected, rtol=1e-2)
        np.testing.assert_allclose(losses[0], expected[0], rtol=1e-5)
        speeds = f"{seconds * 1e3:.3f} | {peer_seconds * 1e3:.3f} | {peer_seconds / seconds:.2f}"
        print(f"| {model.__name__} | {speeds} | {memory:.0f} | {peer_memory:.0f} | {first:.1f} |")


if __name__ == "__main__":
    main()
