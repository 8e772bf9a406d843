"""Train a convolutional network on handwritten digits, store it, quantise it and simulate it on GeneSys.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak,
UCI Machine Learning Repository): 1,797 images of 8 x 8 pixels. It needs `pip install scikit-learn`.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import pmlang as pm
from pmlang.backends import genesys

FOLDER = Path("build/digits")
EPOCHS, HELD_OUT, SIMULATED = 15, 360, 16
RNG = np.random.default_rng(0)


def layer(template, *operands, **settings):
    template(*operands, out := pm.temp(), **settings)
    return out


def weights(name, *shape):
    values = RNG.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape).astype(np.float32)
    return pm.state(f"{name}.weight", values), pm.state(f"{name}.bias", np.zeros(shape[0], np.float32))


def network():
    with pm.Node(name="digits") as graph:
        x = pm.input("image", (pm.parameter("batch"), 1, 8, 8))
        x = layer(pm.relu, layer(pm.conv_bias, x, *weights("conv1", 16, 1, 3, 3), pad=1))
        x = layer(pm.relu, layer(pm.conv_bias, x, *weights("conv2", 32, 16, 3, 3), pad=1))
        x = layer(pm.coarse_flatten, layer(pm.max_pool, x, kernel_size=2, stride=2))
        pm.gemm(x, *weights("classes", 10, 512), pm.output("scores"), transB=True)
    return graph


def accuracy(scores, labels):
    return np.mean(scores.argmax(axis=1) == labels)


def main():
    digits = load_digits()
    order = RNG.permutation(len(digits.target))
    images, labels = digits.images[order, None].astype(np.float32) / 16, digits.target[order].astype(np.int32)
    test, train = slice(HELD_OUT), slice(HELD_OUT, None)

    model = network()
    trainer = pm.Trainer(pm.create_training_graph(model, "cross_entropy", "adam", lr=0.003))
    losses = trainer.fit({"image": images[train], "target": labels[train]}, EPOCHS, batch_size=32)
    print(f"On {trainer.executable.device.name}, the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")

    trainer.save(FOLDER / "checkpoint.safetensors")
    pm.pb_store(trainer.trained(model), FOLDER)
    stored = pm.pb_load(FOLDER / "digits.srdfg")
    real = accuracy(pm.compile(stored)(image=images[test])["scores"], labels[test])
    print(f"Stored in {FOLDER}. Accuracy on {HELD_OUT} held-out images: {real:.1%}.")

    samples = [{"image": images[train][:HELD_OUT]}]
    whole = accuracy(pm.quantize(stored, samples)("scores", image=images[test]), labels[test])
    print(f"Quantised to 8 bits: {whole:.1%}.")

    program = genesys.compile_graph(stored, samples=[{"image": images[train][:SIMULATED]}])
    simulation = program.simulate({"image": images[:SIMULATED]})
    simulated = accuracy(simulation.outputs["scores"], labels[:SIMULATED])
    print(
        f"On GeneSys, {SIMULATED} of them take {simulation.cycles:,} cycles, and {simulated:.0%} are right."
    )
    return real, whole, simulated


if __name__ == "__main__":
    main()
