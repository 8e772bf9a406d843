"""Three domains in one graph: filter a signal, take its spectrum, and classify it.

The classifier learns, one signal at a time, to tell a low tone from a higher one in noise.
The same graph is then scheduled on TABLA, and simulated.
"""

import numpy as np

import pmlang as pm
from pmlang.backends import tabla

SAMPLES, BANDS, TAPS = 64, 16, 9


def build():
    low_pass = np.hamming(TAPS) * np.sinc((np.arange(TAPS) - TAPS // 2) / 2)
    with pm.Node(name="signal_classifier") as graph:
        signal, taps = (
            pm.input("signal", shape=SAMPLES),
            pm.state("taps", init_value=low_pass / low_pass.sum()),
        )
        smooth, real, imag = pm.temp("smooth"), pm.temp("real"), pm.temp("imag")
        pm.fir_filter(signal, taps, smooth)
        pm.fft(smooth, 0, real, imag)

        (k,) = pm.indices(BANDS)
        levels, weights = pm.temp("levels", shape=BANDS), pm.state("weights", init_value=np.zeros(BANDS))
        levels[k] = pm.sqrt(pm.square(real[k]) + pm.square(imag[k])) / SAMPLES
        pm.output("is_high").write(pm.sigmoid(pm.sum([k], weights[k] * levels[k])))
        label, rate = pm.parameter("label", default=0), pm.parameter("rate", default=0.0)
        pm.logistic_regressor_train(levels, weights, label, rate, BANDS)
    return graph


def recordings(rng, count):
    for label in rng.integers(2, size=count).tolist():
        frequency = rng.uniform(2, 5) + 5 * label
        tone = np.sin(2 * np.pi * (frequency * np.arange(SAMPLES) / SAMPLES + rng.random()))
        yield tone + rng.normal(size=SAMPLES), label


def main():
    rng, graph = np.random.default_rng(0), build()
    step = pm.compile(graph)
    for signal, label in recordings(rng, 200):
        step(signal=signal, label=label, rate=1.0)
    right = [(step(signal=signal)["is_high"] > 0.5) == label for signal, label in recordings(rng, 100)]
    print(f"{np.sum(right)} of {len(right)} new signals are classified correctly")

    program, (signal, _) = tabla.compile_graph(graph), next(recordings(rng, 1))
    run = program.simulate({"signal": signal, "weights": np.asarray(step.state["weights"])})
    np.testing.assert_allclose(run.outputs["is_high"], step(signal=signal)["is_high"])
    print(f"TABLA agrees, after {program.operations:,} operations in {run.cycles} cycles")
    return np.mean(right)


if __name__ == "__main__":
    main()
