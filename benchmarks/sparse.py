"""A sparse U-Net on voxels that lie on surfaces, beside spconv's CPU build and a PyTorch loop.

python benchmarks/sparse.py [--voxels 100000 1000000] [--target cpu] [--threads 1] [--alone] [--gradients]

Every timed call is on another cloud than the call before, so each builds its own neighbour tables.
"""

import argparse
import importlib.util
import itertools
import os
import resource
import statistics
import time

import numpy as np

import pmlang as pm

WIDTHS, CHANNELS, CLASSES, SIDE = (16, 32, 64, 128), 4, 20, 2048


def surfaces(voxels, rng, is_sorted):
    """A scene of balls and of flat panels, half of which are upright or level."""
    found = np.zeros(0, np.int64)
    side = np.sqrt(voxels)
    while len(found) < voxels:
        size, centre = rng.uniform(0.1, 0.3) * side, rng.uniform(0.3 * side, side, 3)
        if rng.random() < 0.3:
            points = rng.normal(size=(int(30 * size**2), 3))
            points *= size / 2 / np.linalg.norm(points, axis=1, keepdims=True)
        else:
            frame = np.linalg.qr(rng.normal(size=(3, 3)))[0] if rng.random() < 0.5 else np.eye(3)
            points = rng.uniform(-size / 2, size / 2, (int(10 * size**2), 2)) @ rng.permutation(frame)[:2]
        keys = np.unique(np.ravel_multi_index((points + centre).astype(int).T, (SIDE,) * 3))
        found = np.append(found, np.setdiff1d(keys, found))
    keys = np.sort(found[:voxels]) if is_sorted else rng.permutation(found[:voxels])
    coords = np.column_stack([0 * keys, *np.unravel_index(keys, (SIDE,) * 3)]).astype(np.int32)
    return coords, rng.normal(size=(voxels, CHANNELS)).astype(np.float32)


def unet(layer, cat, x):
    """`layer(kind, level, x, channels, filters)` is a convolution, a bias and, but for the head, a ReLU."""
    skips, channels = [], CHANNELS
    for level, width in enumerate(WIDTHS):
        if level:
            skips.append(x)
            x, channels = layer("down", level, x, channels, width), width
        x, channels = layer("subm", level, layer("subm", level, x, channels, width), width, width), width
    for level, width in reversed(list(enumerate(WIDTHS[:-1]))):
        x = cat(layer("up", level + 1, x, channels, width), skips.pop())
        x, channels = layer("subm", level, layer("subm", level, x, 2 * width, width), width, width), width
    return layer("head", 0, x, channels, CLASSES)


def weights():
    """Gives each layer in turn its weight (out, x, y, z, in) and its bias."""
    rng = np.random.default_rng(0)

    def draw(kind, channels, filters):
        size, taps = {"subm": (3, 12), "down": (2, 4), "up": (2, 1), "head": (1, 1)}[kind]
        weight = rng.normal(0, np.sqrt(2 / taps / channels), (filters, size, size, size, channels))
        return np.float32(weight), np.float32(rng.normal(0, 0.1, filters))

    return draw


def pmlang_graph():
    sp, draw = pm.sparse, weights()

    def layer(kind, level, x, channels, filters):
        weight, bias = (pm.state(init_value=values) for values in draw(kind, channels, filters))
        if kind in ("subm", "head"):
            y = sp.subm_conv3d(x, weight, bias)
        else:
            y = (sp.conv3d if kind == "down" else sp.conv_transpose3d)(x, weight, bias, stride=2)
        return y if kind == "head" else sp.activation(y, "relu")

    with pm.Node(name="unet") as graph:
        pm.output("y").write(unet(layer, sp.cat, sp.input("x", CHANNELS)).features)
    return graph


def pmlang_model(graph, target):
    compiled = pm.compile(graph, target=target)
    return lambda coords, features: compiled({"x.coords": coords, "x.features": features})["y"]


def with_gradients(graph):
    """The graph, also giving the gradient of the mean square of its result for every weight."""
    with graph:
        y = graph["y"]
        at = pm.indices(*y.dims)
        pm.output("loss").write(pm.sum(at, pm.square(y[at])) / y.dims[0])
    return pm.grad(graph, "loss", [name for name, node in graph.nodes.items() if isinstance(node, pm.state)])


def replayed(make):
    """The layers that `make` gives, in an order that each call of the U-Net follows again."""
    layers, draw = [], weights()
    unet(
        lambda kind, level, _, *sizes: layers.append(make(kind, level, *draw(kind, *sizes))),
        lambda *_: None,
        None,
    )
    return itertools.cycle(layers)


def spconv_model():
    import spconv.pytorch as spconv
    import torch

    def make(kind, level, weight, bias):
        sizes = weight.shape[4], weight.shape[0], weight.shape[1]
        if kind in ("subm", "head"):
            module = spconv.SubMConv3d(*sizes, bias=False, indice_key=f"{kind}{level}")
        elif kind == "down":
            module = spconv.SparseConv3d(*sizes, stride=2, bias=False, indice_key=f"step{level}")
        else:
            module = spconv.SparseInverseConv3d(*sizes, bias=False, indice_key=f"step{level}")
        # Its pointwise path reads the weight as (in, out).
        module.weight.data = torch.tensor(weight.T.copy().reshape(weight.shape) if kind == "head" else weight)
        return module.eval(), torch.tensor(bias)

    layers = replayed(make)

    def layer(kind, level, x, *_):
        module, bias = next(layers)
        y = module(x)
        y.features.add_(bias) if kind == "head" else y.features.add_(bias).relu_()
        return y

    def cat(a, b):
        return a.replace_feature(torch.cat([a.features, b.features], 1))

    @torch.no_grad()
    def run(coords, features):
        shape = ((coords[:, 1:].max(0) // 16 + 1) * 16).tolist()
        x = spconv.SparseConvTensor(torch.from_numpy(features), torch.from_numpy(coords), shape, 1)
        return unet(layer, cat, x).features.numpy()

    return run


def pytorch_model():
    import torch

    def make(kind, level, weight, bias):
        return torch.tensor(weight).flatten(1, 3).permute(1, 2, 0).contiguous(), torch.tensor(bias)

    layers = replayed(make)

    def key(x, y, z):
        return (x * 2 * SIDE + y) * 2 * SIDE + z

    def neighbours(sites):
        """The pairs of rows of each tap but the centre. The second half mirrors the first."""
        keys, order = key(*sites.T).sort()
        pairs = []
        for offset in list(itertools.product((-1, 0, 1), repeat=3))[:13]:
            wanted = keys + key(*offset)
            at = torch.searchsorted(keys, wanted)
            found = (keys[at] == wanted).nonzero()[:, 0]
            pairs.append((order[at[found]], order[found]))
        return dict(enumerate(pairs)) | {26 - tap: pair[::-1] for tap, pair in enumerate(pairs)}

    def coarsened(sites):
        keys, parents = key(*(sites // 2).T).unique(return_inverse=True)
        coarse = torch.empty(len(keys), 3, dtype=torch.int64).index_put_((parents,), sites // 2)
        taps = (sites % 2 * torch.tensor([4, 2, 1])).sum(1)
        children = [(taps == tap).nonzero()[:, 0] for tap in range(8)]
        return coarse, {tap: (rows, parents[rows]) for tap, rows in enumerate(children)}

    @torch.no_grad()
    def run(coords, features):
        sites, steps = [torch.from_numpy(coords[:, 1:]).long()], [None]
        for _ in WIDTHS[1:]:
            coarse, pairs = coarsened(sites[-1])
            sites, steps = [*sites, coarse], [*steps, pairs]
        windows = list(map(neighbours, sites))

        def layer(kind, level, x, *_):
            weight, bias = next(layers)
            if kind == "head":
                return torch.addmm(bias, x, weight[0])
            if kind == "subm":
                y, pairs = torch.addmm(bias, x, weight[13]), windows[level]
            else:
                y, pairs = bias.repeat(len(sites[level - (kind == "up")]), 1), steps[level]
            for tap, pair in pairs.items():
                sources, targets = pair[::-1] if kind == "up" else pair
                y.index_add_(0, targets, x.index_select(0, sources) @ weight[tap])
            return y.relu_()

        return unet(layer, lambda a, b: torch.cat([a, b], 1), torch.from_numpy(features)).numpy()

    return run


def timed(model, cloud):
    """With one thread, the processor's time is the same as the clock's, but other work doesn't disturb it."""
    clock = time.process_time if os.environ.get("PMLANG_THREADS") == "1" else time.perf_counter
    start = clock()
    result = model(*cloud)
    return clock() - start, result


def compare(models, clouds, repeats):
    first = {name: timed(model, clouds[0])[0] for name, model in models.items()}
    seconds, errors = {name: [] for name in models}, dict.fromkeys(models, 0.0)
    for cloud in itertools.islice(itertools.cycle(clouds), 1, repeats + 1):
        results = {name: timed(model, cloud) for name, model in models.items()}
        for name, (taken, result) in results.items():
            seconds[name].append(taken)
            error = np.abs(result - results["pmlang"][1]).max() / np.abs(result).max()
            errors[name] = max(errors[name], error)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(
            f"  {name:14} first {first[name]:6.2f} s, median {median * 1e3:6.0f} ms,"
            f" best {min(seconds[name]) * 1e3:6.0f} ms, {median / medians['pmlang']:4.1f}x;"
            f" differs by {errors[name]:.0e}"
        )
    assert errors.get("PyTorch loop", 0) < 1e-4, "the results differ"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--voxels", type=int, nargs="+", default=[100_000])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--repeats", type=int, default=6)
    parser.add_argument("--sorted", action="store_true", help="give the rows sorted, and not shuffled")
    parser.add_argument("--alone", action="store_true", help="no peers, so that the memory is pmlang's")
    parser.add_argument("--gradients", action="store_true", help="also time pmlang with every gradient")
    parser.add_argument("--threads", help="for every contender; by default, all cores")
    options = parser.parse_args()
    if options.threads:
        os.environ.update(
            dict.fromkeys(["PMLANG_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"], options.threads)
        )
    for voxels in options.voxels:
        rng = np.random.default_rng(1)
        clouds = [surfaces(int(voxels * share), rng, options.sorted) for share in (1, 0.99, 1.01)]
        models = {"pmlang": pmlang_model(pmlang_graph(), options.target)}
        if options.gradients:
            models["with gradients"] = pmlang_model(with_gradients(pmlang_graph()), options.target)
        if not options.alone:
            models["PyTorch loop"] = pytorch_model()
            models |= {"spconv": spconv_model()} if importlib.util.find_spec("spconv") else {}
        print(f"{voxels:,} voxels")
        compare(models, clouds, options.repeats)
        kept = min(timed(models["pmlang"], clouds[0])[0] for _ in range(4))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"  pmlang on the same cloud again: {kept * 1e3:.0f} ms")
        print(f"  peak memory of this process: {peak} MiB")


if __name__ == "__main__":
    main()
