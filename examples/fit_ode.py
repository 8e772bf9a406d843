"""Find a pendulum's stiffness and damping from its swing, by gradients through a Runge-Kutta solver."""

import numpy as np

import pmlang as pm

SECONDS, TRUE_RATES = 2.0, np.array([4.0, 0.6])


def build():
    with pm.Node(name="pendulum") as graph:
        n = pm.parameter("n")
        rates, seen = pm.input("rates", shape=2), pm.input("seen", shape=n)
        angle, speed, angles = pm.temp("angle"), pm.temp("speed"), pm.output("angles", shape=n)
        h = SECONDS / n

        def slopes(angle, speed):
            return speed, -rates[0] * pm.sin(angle) - rates[1] * speed

        angle.write(1.0)
        with pm.loop(0, n - 1) as t:
            a1, s1 = slopes(angle, speed)
            a2, s2 = slopes(angle + h / 2 * a1, speed + h / 2 * s1)
            a3, s3 = slopes(angle + h / 2 * a2, speed + h / 2 * s2)
            a4, s4 = slopes(angle + h * a3, speed + h * s3)
            angle += h / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
            speed += h / 6 * (s1 + 2 * s2 + 2 * s3 + s4)
            angles[t] = angle
        (i,) = pm.indices(n)
        pm.output("loss").write(pm.mean([i], (angles[i] - seen[i]) ** 2))
    return graph


def main(steps=1000, rounds=200):
    """Returns the rates that it finds."""
    graph = pm.grad(build(), "loss", "rates")
    run = pm.compile(graph, ["angles", "loss", "rates_grad"])
    seen = run(rates=TRUE_RATES, seen=np.zeros(steps))["angles"]
    rates, velocity = np.array([2.5, 0.1]), 0
    for _ in range(rounds):
        results = run(rates=rates, seen=seen)
        velocity = 0.8 * velocity - results["rates_grad"]
        rates = rates + velocity
    print(f"stiffness {rates[0]:.3f}, damping {rates[1]:.3f}, loss {results['loss'].item():.1e}")
    return rates


if __name__ == "__main__":
    main()
