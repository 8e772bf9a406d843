"""Rank sentences by how close their meaning is to the first one's, with all-MiniLM-L6-v2.

pip install huggingface_hub tokenizers
python examples/embed_sentences.py "A query" "A sentence" "Another sentence"
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import pmlang as pm

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["How do I bake bread?", "The train leaves at noon.", "Knead the dough and put it in the oven."]


def embedding_graph():
    """The published model, and a formula after it: the sum over real tokens, scaled to length 1."""
    with pm.from_onnx(hf_hub_download(MODEL, "onnx/model.onnx")) as graph:
        hidden, mask = graph["last_hidden_state"], graph["attention_mask"]
        s, t, d = pm.indices(*hidden.shape)
        total = pm.sum([t], pm.where(mask[s, t] > 0, hidden[s, t, d], 0))
        pm.output("embedding")[s, d] = total * pm.rsqrt(pm.sum([d], total * total))
    return graph


def tokens(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(each, field) for each in encoded]) for name, field in fields.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--target", default="auto")
    arguments = parser.parse_args()

    embed = pm.compile(embedding_graph(), outputs=["embedding"], target=arguments.target)
    vectors = embed(tokens(arguments.sentences))["embedding"]
    for similarity, sentence in sorted(zip(vectors @ vectors[0], arguments.sentences), reverse=True):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
