"""Stream SmolLM2-135M-Instruct's answer to a question.

pip install huggingface_hub tokenizers
python examples/generate_text.py "Why is the sky blue?"
"""

import argparse
import itertools
import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import pmlang as pm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|im_end|>"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"  # as it was trained
CONTEXT = 8192  # tokens, the most that it was trained on
PIECE = 256  # tokens of a prompt in one call, which reserves memory for each one's scores


def generate(model, prompt, temperature=0.0, seed=0):
    """The tokens that follow a prompt, without end. At temperature 0, each is the likeliest."""
    rng = np.random.default_rng(seed)
    model.state["position"], tokens = np.int32(0), prompt
    while len(tokens) > PIECE:
        model(input=np.array([tokens[:PIECE]]))
        tokens = tokens[PIECE:]
    while True:
        (logits,) = model(input=np.array([tokens]))["output"]
        noise = temperature * rng.gumbel(size=len(logits)) if temperature else 0
        tokens = [int(np.argmax(logits + noise))]
        yield tokens[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--bits", type=int, choices=(8, 4), help="by default, the file's 16")
    parser.add_argument("--target", default="auto", choices=("auto", "cpu", "gpu", "reference"))
    arguments = parser.parse_args()

    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    turns = f"<|im_start|>system\n{SYSTEM}{END}\n<|im_start|>user\n{arguments.question}{END}\n"
    prompt = tokenizer.encode(f"{turns}<|im_start|>assistant\n").ids
    most = min(max(arguments.tokens, 0), CONTEXT - len(prompt))
    if most < 0:
        parser.error(f"the prompt has {len(prompt):,} tokens, and the model takes {CONTEXT:,}")
    # With few capacities and an open length, the next question finds its kernels in the cache.
    capacity = next(size for size in (512, 2048, CONTEXT) if size >= len(prompt) + most)
    graph = pm.models.llama(folder, arguments.bits, capacity=capacity)
    model = pm.compile(graph, target=arguments.target, dynamic="tokens")
    answer = generate(model, prompt, arguments.temperature)

    stream, times = DecodeStream(skip_special_tokens=True), []
    for token in itertools.islice(answer, most):
        if token == tokenizer.token_to_id(END):
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
        times.append(time.perf_counter())
    print()
    if len(times) > 2:  # the first two wait for the compiler
        print(f"{(len(times) - 2) / (times[-1] - times[1]):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
