import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pmlang as pm

TARGETS = ["cpu", pytest.param("gpu", marks=pytest.mark.slow)]


def perceptron(batch=None, squash=False):
    rng = np.random.default_rng(1)
    shapes = {"w1": (5, 8), "b1": (8,), "w2": (8, 3)}
    weights = {name: rng.normal(size=shape).astype(np.float32) / 2 for name, shape in shapes.items()}
    with pm.Node(name="perceptron") as graph:
        x = pm.input("x", (batch or pm.parameter("batch"), 5))
        w1, b1, w2 = (pm.state(name, value) for name, value in weights.items())
        scores = pm.tanh(x @ w1 + b1) @ w2
        pm.output("y").write(pm.sigmoid(scores) if squash else scores)
    return graph, weights


def samples(count=22):
    x = np.random.default_rng(2).normal(size=(count, 5)).astype(np.float32)
    return {"x": x, "target": x[:, :3].argmax(axis=1).astype(np.int32)}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("loss", "reference", "optimizer", "settings"),
    [
        ("cross_entropy", F.cross_entropy, "adam", {"lr": 0.05}),
        ("nll", F.nll_loss, "sgd", {"lr": 0.1}),
        ("mse", F.mse_loss, "sgd", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
        ("l1", F.l1_loss, "sgd", {"lr": 0.1, "momentum": 0.5, "nesterov": True}),
        ("binary_cross_entropy", F.binary_cross_entropy, "adam", {"betas": (0.0, 0.9), "weight_decay": 0.1}),
        ("logistic", F.binary_cross_entropy_with_logits, "adam", {}),
    ],
)
def test_steps_agree_with_pytorch(loss, reference, optimizer, settings, target):
    squash = loss == "binary_cross_entropy"
    (graph, weights), data = perceptron(squash=squash), samples()
    if loss not in ("cross_entropy", "nll"):
        data["target"] = np.eye(3, dtype=np.float32)[data["target"]]
    trainer = pm.Trainer(pm.create_training_graph(graph, loss, optimizer, **settings), target)
    w1, b1, w2 = tensors = [torch.tensor(each, requires_grad=True) for each in weights.values()]
    stepper = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](tensors, **settings)
    wanted = torch.tensor(data["target"])
    for _ in range(4):
        stepper.zero_grad()
        scores = torch.tanh(torch.tensor(data["x"]) @ w1 + b1) @ w2
        expected = reference(
            scores.sigmoid() if squash else scores, wanted if wanted.ndim > 1 else wanted.long()
        )
        expected.backward()
        stepper.step()
        assert trainer.step(data) == pytest.approx(expected.item(), abs=1e-5)
    for name, tensor in zip(weights, tensors):
        np.testing.assert_allclose(trainer.executable.state[name], tensor.detach(), atol=1e-5)
        assert trainer.executable.state[name].dtype == np.float32


def test_binary_cross_entropy_is_finite_at_certainty():
    with pm.Node(name="certain") as graph:
        pm.binary_cross_entropy_loss(pm.input("p", (4,)), pm.input("y", (4,)), pm.output("loss"))
    feeds = {"p": np.array([0.0, 1, 0, 1]), "y": np.array([0.0, 1, 1, 0])}
    loss, gradient = pm.grad(graph, "loss", "p")(["loss", "p_grad"], feeds)
    assert loss == 50 and np.isfinite(gradient).all()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("batch", [None, 4])
def test_a_checkpoint_in_mid_epoch_resumes_exactly(batch, target, tmp_path):
    model, _ = perceptron(batch)
    pm.pb_store(pm.create_training_graph(model, optimizer="adam", lr=0.05), tmp_path)
    graph, path = pm.pb_load(tmp_path / "perceptron.srdfg"), tmp_path / "checkpoint.safetensors"
    first, second = pm.Trainer(graph, target, seed=7), pm.Trainer(graph, target)
    means = first.fit(samples(), 4, 4, after_step=lambda each: len(each.history) == 8 and each.save(path))
    assert means[-1] < means[0] / 2 and len(first.history) == (20 if batch else 24)
    second.load(path)
    second.fit(samples(), 4, 4)
    assert second.history == first.history
    trained = second.trained(model)
    np.testing.assert_array_equal(trained.nodes["w1"].init_value, first.executable.state["w1"])


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    model, path = perceptron()[0], tmp_path / "checkpoint"
    other = pm.Trainer(pm.create_training_graph(model, optimizer="adam"), "reference")
    other.step(samples())
    other.save(path)
    trainer = pm.Trainer(pm.create_training_graph(model), "reference")
    with pytest.raises(pm.FileFormatError, match="adam_step"):
        trainer.load(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(pm.FileFormatError, match="not a trainer's checkpoint"):
        trainer.load(path)
    np.testing.assert_array_equal(trainer.executable.state["w1"], model.nodes["w1"].init_value)


def test_rates_can_be_scaled_and_changed_between_steps():
    model, weights = perceptron()
    graph = pm.create_training_graph(model, parameters=["w1", "w2"], rate_multipliers={"w1": 0})
    trainer = pm.Trainer(graph, "reference")
    state = trainer.executable.state
    trainer.step(samples())
    assert [np.array_equal(state[name], each) for name, each in weights.items()] == [True, True, False]
    state["learning_rate"] = np.float32(0)
    assert trainer.step(samples()) == trainer.step(samples())


def test_the_statistics_of_a_batch_norm_are_not_trained():
    with pm.Node(name="normalised") as model:
        vectors = [pm.state(name, np.ones(3, np.float32)) for name in ("scale", "b", "mean", "var")]
        pm.batch_norm(pm.input("x", (4, 3)), *vectors, pm.output("y"))
    graph = pm.create_training_graph(model)
    assert [name for name in graph.nodes if name.endswith("_grad")] == ["scale_grad", "b_grad"]


@pytest.mark.slow
def test_the_digits_example_reaches_97_percent(tmp_path, monkeypatch):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_digits.py"))
    monkeypatch.chdir(tmp_path)
    real, quantised, simulated = example["main"]()
    assert min(real, quantised) >= 0.97 and simulated >= 0.9


def test_mistakes_are_named():
    model, _ = perceptron(4)
    with pytest.raises(pm.UnknownNameError, match="did you mean 'momentum'"):
        pm.create_training_graph(model, momentun=0.9)
    with pytest.raises(pm.UnknownNameError, match="no loss named 'hinge'"):
        pm.create_training_graph(model, "hinge")
    trainer = pm.Trainer(pm.create_training_graph(model), "reference")
    with pytest.raises(pm.ShapeError, match="same number of samples"):
        trainer.fit(samples() | {"target": np.zeros(3, int)})
    with pytest.raises(pm.FeedError, match="3 samples"):
        trainer.fit(samples(3))


def test_mistakes_in_using_a_trainer_are_named(tmp_path):
    with pm.Node(name="linear") as model:
        pm.output("y").write(pm.input("x", (4, 2)) @ pm.state("w", np.ones((2, 3), "float32")))
    with pytest.raises(pm.GraphError, match="create_training_graph"):
        pm.Trainer(model)
    trainer, x, labels = pm.Trainer(pm.create_training_graph(model)), np.ones((4, 2), "float32"), np.arange(4)
    with pytest.raises(pm.FeedError, match=r"by name \(x, target\)"):
        trainer.fit((x, labels))
    with pytest.raises(pm.FeedError, match="is that array its 'target'"):
        trainer.fit({"x": x, "y": labels})
    with pytest.raises(pm.SubscriptError, match=r"class_scores\[\w+, target"):
        trainer.fit({"x": x, "target": labels})
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        trainer.load(tmp_path)
