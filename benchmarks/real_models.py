"""`compare_models` on a rewrite of SmolLM2-135M-Instruct: its verdicts, its time and its memory.

It needs ``transformers``, and downloads 270 MB from the Hugging Face Hub. It exits with 1 if a
right port fails, or if the planted faults are not exactly the modules that are named.

    python benchmarks/real_models.py [verdicts] [time] [memory] [TOKENS ...]
"""

import argparse
import inspect
import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from smollm import FastLlama
from timing import best, duration, header, row
from torch.nn import functional as F

import tensormatch as tm

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAULTS = ["model.layers.3.self_attn", "model.layers.14.mlp", "model.layers.25.input_layernorm"]


def tokens_of(count):
    """Real text, since random tokens would not bring out the model's few huge activations."""
    text = inspect.getsource(argparse)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    return tokenizer(text, return_tensors="pt", truncation=True, max_length=count).input_ids


def with_faults(port):
    port.blocks[3].attention.theta = 10_000
    port.blocks[14].feed_forward.activation = lambda x: F.gelu(x, approximate="tanh")
    port.blocks[25].attention_norm.epsilon = 1e-2
    return port


def verdicts(reference, lengths):
    header("Port", "Tokens", "Outputs", "Noise", "Faulty modules")
    right = True
    for length in lengths:
        for dtype in torch.float32, torch.bfloat16:
            for planted in [], FAULTS:
                port = FastLlama(reference).to(dtype)
                port = with_faults(port) if planted else port
                report = tm.compare_models(port, reference, tokens_of(length))
                title = f"{str(dtype).removeprefix('torch.')}, {len(planted)} faults"
                named = ", ".join(report.faulty) or "none"
                row([title, length, len(report.layers), f"{report.noise:.1e}", named])
                # The port has no module for its activation, but the reference does.
                found = [path.removesuffix(".act_fn") for path in report.faulty]
                if found != planted or report.ok == bool(planted):
                    print(report)
                    right = False
    return right


def time(reference, lengths):
    header("Tokens", "Running both", "compare_models", "Ratio")
    port = FastLlama(reference)
    for length in lengths:
        tokens = tokens_of(length)
        both = best(lambda tokens=tokens: run_both(port, reference, tokens))
        ours = best(lambda tokens=tokens: str(tm.compare_models(port, reference, tokens)))
        row([length, duration(both), duration(ours), f"{ours / both:.1f}x"])
    return True


def run_both(port, reference, tokens):
    with torch.no_grad():
        port(tokens)
        reference(tokens)


def compare_with_spill(port, reference, tokens):
    with tempfile.TemporaryDirectory() as folder:
        tm.compare_models(port, reference, tokens, spill=folder)


def peak_here(task, length):
    """This process's peak resident bytes during ``task``, as Linux counts them."""
    reference = load_reference()
    port = FastLlama(reference)
    tm.compare_models(port, reference, tokens_of(16))  # Loads what it needs.
    tokens = tokens_of(length)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of loading.
    task(port, reference, tokens)
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def peak_of(task, length):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(peak_here, (task, length))


def memory(reference, lengths):
    """What `compare_models` adds to the peak of just running both models."""
    header("Tokens", "Running both", "The reference's recording", "compare_models", "With spill")
    for length in lengths:
        views = tm.record(reference, tokens_of(length)).views().values()
        recording = sum(view.read().nbytes for view in set(views))
        del views
        both = peak_of(run_both, length)
        added = [peak_of(task, length) - both for task in (tm.compare_models, compare_with_spill)]
        cells = [f"+{extra / 1e6:,.0f} MB ({extra / recording:.2f}x)" for extra in added]
        row([length, f"{both / 1e6:,.0f} MB", f"{recording / 1e6:,.0f} MB", *cells])
    return True


def load_reference():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()


def main(arguments):
    parts = {"verdicts": verdicts, "time": time, "memory": memory}
    chosen = [parts[word] for word in arguments if not word.isdecimal()] or parts.values()
    lengths = [int(word) for word in arguments if word.isdecimal()] or [128, 1280]
    reference = load_reference()
    results = []
    for part in chosen:
        results.append(part(reference, lengths))
        print()
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
