"""`compare_models` on a rewrite of SmolLM2-135M-Instruct: its verdicts, its time and its memory.

It needs ``transformers``, and downloads 270 MB from the Hugging Face Hub. It exits with 1 if a
right port fails, or if the planted faults are not exactly the modules that are named.

    python benchmarks/real_models.py [verdicts] [time] [memory] [TOKENS ...]
"""

import argparse
import inspect
import sys
import tempfile
import tracemalloc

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
        with torch.no_grad():
            both = best(lambda tokens=tokens: (port(tokens), reference(tokens)))
        ours = best(lambda tokens=tokens: str(tm.compare_models(port, reference, tokens)))
        row([length, duration(both), duration(ours), f"{ours / both:.1f}x"])
    return True


def peak_of(function, *arguments, **options):
    """The most memory that it holds in NumPy and Python, where every kept value lies."""
    tracemalloc.start()
    function(*arguments, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def memory(reference, lengths):
    header("Tokens", "The reference's recording", "compare_models", "With spill")
    port = FastLlama(reference)
    tm.compare_models(port, reference, tokens_of(16))  # Loads what it needs.
    for length in lengths:
        tokens = tokens_of(length)
        recording = peak_of(tm.record, reference, tokens)
        with tempfile.TemporaryDirectory() as folder:
            peaks = [
                peak_of(tm.compare_models, port, reference, tokens, spill=spill)
                for spill in (None, folder)
            ]
        cells = [f"{peak / 1e6:,.0f} MB ({peak / recording:.2f}x)" for peak in peaks]
        row([length, f"{recording / 1e6:,.0f} MB", *cells])
    return True


def main(arguments):
    parts = {"verdicts": verdicts, "time": time, "memory": memory}
    chosen = [parts[word] for word in arguments if not word.isdecimal()] or parts.values()
    lengths = [int(word) for word in arguments if word.isdecimal()] or [128, 1280]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    reference = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    results = []
    for part in chosen:
        results.append(part(reference, lengths))
        print()
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
