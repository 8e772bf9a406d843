"""The examples that download trained models."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[3] / "examples"


def printed_rows(example, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments, "--target", "cpu"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [line.split(maxsplit=1) for line in printed.splitlines()]


def test_a_picture_is_named():
    import sklearn.datasets

    rows = printed_rows(
        "classify_picture.py", Path(sklearn.datasets.__file__).with_name("images") / "flower.jpg"
    )
    assert len(rows) == 5
    assert "daisy" in [name for _, name in rows]


def test_sentences_are_ranked_by_meaning():
    query, unrelated, related = (
        "How do I bake bread?",
        "The train is late.",
        "Knead the dough, then heat the oven.",
    )
    scores, sentences = zip(*printed_rows("embed_sentences.py", query, unrelated, related))
    assert sentences == (query, related, unrelated)
    assert float(scores[0]) == 1 and float(scores[1]) > float(scores[2]) + 0.3
