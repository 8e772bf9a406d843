"""A Llama model beside eager PyTorch and llama.cpp: python -m benchmarks.language_model

It needs transformers. llama.cpp's rows need the package gguf, and llama-bench on the PATH. Build that for the
processor, as its CMake does by default: conda-forge's has no AVX, and is several times slower.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import torch
import transformers

import pmlang as pm
from benchmarks.harness import Table, check, milliseconds
from pmlang.backends.cpu import CpuDevice

STORY = "Once upon a time, in a village by the sea, there lived an old woman who mended nets. "
PROMPT, NEW_LENGTHS, DECODED = 128, (17, 43, 90), 64  # tokens
ROUNDS = 3  # of which the fastest counts, on every side
# For each width: llama.cpp's types, and how far logits may be from float32's.
WIDTHS = {16: (("F16", "BF16"), 1e-4), 8: (("Q8_0",), 0.1), 4: (("Q4_0",), 0.6)}


def seconds_of(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def measure(start, step, ids):
    """Tokens a second when decoding and in a prompt, and the seconds to a first token at a new length.

    `start` takes a prompt and `step` one more token. Each gives the next logits.
    """
    start(ids[:PROMPT])
    step(ids[PROMPT])
    first = statistics.median(seconds_of(lambda n=n: start(ids[:n]).argmax()) for n in NEW_LENGTHS)
    prompts, decodings = [], []
    for _ in range(ROUNDS):
        prompts.append(seconds_of(lambda: start(ids[:PROMPT])))
        start(ids[:1])
        decodings.append(seconds_of(lambda: [step(token).argmax() for token in ids[1 : DECODED + 1]]))
    return DECODED / min(decodings), PROMPT / min(prompts), first


def pytorch(model):
    cache = [None]

    @torch.inference_mode()
    def run(ids, past):
        result = model(torch.tensor([ids]), past_key_values=past, logits_to_keep=1)
        cache[0] = result.past_key_values
        return result.logits[0, -1].numpy()

    return lambda ids: run(ids, None), lambda token: run([token], cache[0])


def ours(folder, bits, device):
    exe = pm.compile(pm.models.llama(folder, None if bits == 16 else bits), "output", device)
    for length in (1, 2):  # decoding, and then prompts of any length
        exe(input=np.zeros((1, length), np.int64))
    return (
        lambda ids: exe(input=np.array([ids]), position=np.int32(0))["output"][0],
        lambda token: exe(input=np.array([[token]]))["output"][0],
    )


def write_gguf(model, kind, path):
    """Without a tokenizer, which llama-bench doesn't use."""
    import gguf

    config, stored = model.config, gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values, renamed = parameter.detach().numpy(), names.get_name(name, (".weight", ".bias"))
        if ".q_proj" in name or ".k_proj" in name:  # it turns neighbouring features
            halves = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 1:
            writer.add_tensor(renamed, values)
        else:
            writer.add_tensor(renamed, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(model, kind, threads):
    """Tokens a second when decoding and in a prompt, by llama-bench, with flash attention or without."""
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, kind, path := Path(folder, "model.gguf"))
        options = f"-t {threads} -p {PROMPT} -n {DECODED} -r {ROUNDS} -fa 0,1 -ngl 0 -o json"
        run = subprocess.run(["llama-bench", "-m", path, *options.split()], capture_output=True, check=True)
    rows = json.loads(run.stdout)
    return [max(max(row["samples_ts"]) for row in rows if row[tokens]) for tokens in ("n_gen", "n_prompt")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--bits", type=int, nargs="+", default=list(WIDTHS), choices=WIDTHS)
    options, device = parser.parse_args(), CpuDevice()
    folder = options.model
    if not Path(folder).is_dir():
        folder = huggingface_hub.snapshot_download(folder, allow_patterns=["*.json", "*.safetensors"])
    torch.set_num_threads(device.threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(STORY * 12).input_ids

    def logits(start, step):
        return np.stack([start(ids[:20]), *map(step, ids[20:24])])

    columns = "Decoding, tokens/s", f"Prompt of {PROMPT}, tokens/s", "First token at a new length, ms"
    table = Table(f"{options.model} on {device.name}", "Weights", "Runtime", *columns)

    def report(weights, runtime, decoding, prompt, first=None):
        table.row(weights, runtime, f"{decoding:.1f}", f"{prompt:.0f}", milliseconds(first))

    expected = logits(*pytorch(model))
    report("float32", "PyTorch", *measure(*pytorch(model), ids))
    for bits in options.bits:
        (kinds, tolerance), calls = WIDTHS[bits], ours(folder, bits, device)
        check(f"{bits} bits", logits(*calls), expected, tolerance)
        report(f"{bits} bits", "pmlang", *measure(*calls, ids))
        del calls
        for kind in kinds if shutil.which("llama-bench") else ():
            report(kind, "llama.cpp", *llama_cpp(model, kind, device.threads))


if __name__ == "__main__":
    main()
