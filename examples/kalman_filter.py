"""Track a point in the plane from noisy positions. The whole Kalman filter is one graph, with one loop."""

import numpy as np

import pmlang as pm

STEP, JOLT, NOISE = 0.1, 0.05, 1.0  # seconds, and the deviations of a change of speed and of a reading
MOTION = np.eye(4) + STEP * np.eye(4, k=2)  # of (x, y, x speed, y speed)
SENSOR = np.eye(2, 4)


def build():
    with pm.Node(name="kalman") as graph:
        n = pm.parameter("n")
        readings, track = pm.input("readings", shape=(n, 2)), pm.output("track", shape=(n, 4))
        mean, spread = pm.state("mean", np.zeros(4)), pm.state("spread", 100 * np.eye(4))
        with pm.loop(0, n - 1) as t:
            mean.write(MOTION @ mean)
            spread.write(MOTION @ spread @ MOTION.T + np.diag([0, 0, JOLT**2, JOLT**2]))
            gains = pm.temp("gains", shape=(2, 4))
            pm.solve(SENSOR @ spread @ SENSOR.T + NOISE**2 * np.eye(2), SENSOR @ spread, gains)
            mean += gains.T @ (readings[t, :] - SENSOR @ mean)
            spread -= gains.T @ (SENSOR @ spread)
            track[t, :] = mean
    return graph


def main(steps=10_000, target="auto"):
    """Returns the error of the readings, and that of the estimates."""
    rng = np.random.default_rng(0)
    truth = STEP * rng.normal(0, JOLT, (steps, 2)).cumsum(0).cumsum(0)
    readings = truth + rng.normal(0, NOISE, truth.shape)
    track = pm.compile(build(), target=target)(readings=readings)["track"]
    errors = [np.sqrt(np.mean((positions - truth) ** 2)) for positions in (readings, track[:, :2])]
    print(f"root mean square error: {errors[0]:.3f} as read, {errors[1]:.3f} filtered")
    return errors


if __name__ == "__main__":
    main()
