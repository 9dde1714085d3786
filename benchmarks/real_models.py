"""Plants faults at random layers of real models, and checks that `compare_models` names them.

It needs ``transformers``, and downloads about 600 MB from the Hugging Face Hub. Exits with 1 if
a correct model diverges, or a fault is not named. One that changes its own layer by no more than
rounding could is counted apart.

    python benchmarks/real_models.py [FAULTS_PER_MODEL] [SEED]
"""

import copy
import random
import sys

import torch
import transformers
from huggingface_hub import hf_hub_download
from timing import best, duration, header, ratio, row
from torch import nn

import tensormatch as tm
from tensormatch.models.noise import JUMP

SENTENCES = [
    "A port of a model rarely gives the same answer on its first run, and nobody knows why.",
    "Which layer is it?",
    "Padding makes the shorter sentences as long as the longest one.",
]
ENCODER, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
ROUNDING = 2e-6  # The floor for float32.


def text_model(name, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    return kind.from_pretrained(name).eval(), inputs, inputs["attention_mask"]


def image_model(name):
    coarse = torch.randn(2, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    images = nn.functional.interpolate(coarse, size=160, mode="bicubic")
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    return model, {"pixel_values": images}, None


def another_kernel(model):
    """A correct port that rounds differently."""
    port = copy.deepcopy(model)
    if any(isinstance(module, nn.Conv2d) for module in port.modules()):
        return port.to(memory_format=torch.channels_last)
    port.set_attn_implementation("eager")
    return port


def scale_weight(module):
    module.weight = nn.Parameter(module.weight * 1.02)  # A new one, since it may be tied.


def raise_epsilon(module):
    module.eps = 1e-3


def swap_activation(module):
    name = type(module).__name__
    tanh = "none" if name == "NewGELUActivation" else "tanh"
    module.forward = (nn.LeakyReLU() if name == "ReLU" else nn.GELU(tanh)).forward


def scale_attention(module):
    module.scaling *= 1.02


FAULTS = {
    scale_weight: lambda module: getattr(module, "weight", None) is not None,
    raise_epsilon: lambda module: hasattr(module, "eps"),
    swap_activation: lambda module: any(name in type(module).__name__ for name in ("GELU", "ReLU")),
    scale_attention: lambda module: hasattr(module, "scaling"),
}


def with_fault(port, rng):
    places = {
        plant: [path for path, module in port.named_modules() if fits(module)]
        for plant, fits in FAULTS.items()
    }
    plant = rng.choice([plant for plant in places if places[plant]])
    path = rng.choice(places[plant])
    faulty = copy.deepcopy(port)
    plant(faulty.get_submodule(path))
    return faulty, path, plant.__name__


def error_at(report, path):
    return max(layer.rel_l2 or 0 for layer in report.layers if layer.path == path)


def check(title, port, expected, inputs, count, rng, **options):
    """Prints one row, and gives what went wrong. A fault goes into whichever side is PyTorch."""
    clean = tm.compare_models(port, expected, inputs, **options)
    wrong = [] if clean.ok else [f"{title}: {clean}"]
    named = faint = 0

    def finest(report, port):
        """The noise of bfloat16 is no excuse, since it is rechecked."""
        if clean.precision != "bfloat16":
            return report
        return tm.compare_models(port, expected, inputs, recheck="float32", **options)

    noise = finest(clean, port).noise
    for _ in range(count):
        if isinstance(port, str):
            faulty, path, fault = with_fault(expected, rng)
            report = tm.compare_models(faulty, port, inputs, **options)
        else:
            faulty, path, fault = with_fault(port, rng)
            report = tm.compare_models(faulty, expected, inputs, **options)
        if report.first_divergence == path:
            named += 1
        elif error_at(finest(report, faulty), path) < max(JUMP * noise, ROUNDING):
            faint += 1
        else:
            wrong.append(f"{title}: {fault} at {path}, but {report}")
    verdict = "no divergence" if clean.ok else "DIVERGES"
    row([title, len(clean.layers), verdict, f"{clean.noise:.1e}", f"{named} of {count}", faint])
    return wrong


def by_hand(actual, expected, inputs):
    """What people write today: hooks, and `torch.testing` on every layer."""

    def outputs(model):
        found = []

        def keep(module, args, output):
            first = output[0] if isinstance(output, tuple | dict) else output
            found.append(first.clone())

        hooks = [module.register_forward_hook(keep) for module in model.modules()]
        with torch.no_grad():
            model(**inputs)
        for hook in hooks:
            hook.remove()
        return found

    failures = []
    for mine, theirs in zip(outputs(actual), outputs(expected), strict=True):
        try:
            torch.testing.assert_close(mine, theirs)
        except AssertionError as error:
            failures.append(str(error))
    return failures


def race(title, actual, expected, inputs, mask):
    peer = best(lambda: by_hand(actual, expected, inputs), 4, runs=5)
    ours = best(lambda: str(tm.compare_models(actual, expected, inputs, mask=mask)), 4, runs=5)
    row([title, duration(peer), duration(ours), ratio(peer, ours)])


def main(count=10, seed=0):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rng = random.Random(seed)
    models = {
        "MiniLM": text_model(ENCODER, transformers.AutoModel),
        "DistilGPT2": text_model("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
        "ResNet-50": image_model("microsoft/resnet-50"),
    }
    header("Port", "Paired outputs", "Without a fault", "Noise", "Named exactly", "Under the noise")
    wrong = []
    for name, (model, inputs, mask) in models.items():
        wrong += check(
            f"{name}, a copy", copy.deepcopy(model), model, inputs, count, rng, mask=mask
        )
        port = another_kernel(model)
        wrong += check(f"{name}, other kernels", port, model, inputs, count, rng, mask=mask)
        wrong += check(f"{name}, bfloat16", port.bfloat16(), model, inputs, count, rng, mask=mask)
    model, inputs, mask = models["MiniLM"]
    export = hf_hub_download(EXPORT, "onnx/model.onnx")
    model = copy.deepcopy(model)
    model.pooler = None  # The export has none, so no fault there could be found.
    wrong += check("MiniLM, ONNX export", export, model, inputs, count, rng, mask=mask)

    print()
    header("Comparison", "Hooks and torch.testing", "compare_models", "Speed-up")
    for name, (model, inputs, mask) in models.items():
        port = another_kernel(model)
        race(f"{name}, correct", port, model, inputs, mask)
        race(f"{name}, faulty", with_fault(port, rng)[0], model, inputs, mask)
    print(*wrong, sep="\n\n")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
