"""Small models with the structure of real ones."""

import copy
import warnings

import torch
from torch import nn

WIDTH = 32


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.scale = WIDTH**-0.5

    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.transpose(1, 2) * self.scale
        weights = scores.masked_fill(mask[:, None] == 0, -1e4).softmax(-1)
        return self.out(weights @ v), weights


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1 = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.ln_2 = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.drop = nn.Dropout(0.1)

    def forward(self, x, mask):
        x = x + self.attn(self.ln_1(x), mask)[0]
        return x + self.drop(self.mlp(self.ln_2(x)))


class Encoder(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.embed = nn.Embedding(50, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, ids, mask):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, mask)
        return {"hidden": x, "pooled": x[:, 0].tanh()}


class Residual(nn.Module):
    """Calls one activation twice, and works in place."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.bn1, self.bn2 = (nn.BatchNorm2d(8) for _ in range(2))
        self.relu = nn.ReLU(inplace=True)
        for norm in (self.bn1, self.bn2):
            norm.running_mean.normal_(0, 0.3)
            norm.running_var.uniform_(0.3, 2)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Slots:
    __slots__ = ("_state",)

    def __init__(self, state):
        self._state = state


def encoder(seed=0):
    torch.manual_seed(seed)
    mask = (torch.arange(10) < torch.tensor([[10], [6], [3]])).long()
    return Encoder().eval(), {"ids": torch.randint(50, (3, 10)), "mask": mask}


def resnet(seed=0):
    torch.manual_seed(seed)
    stage = nn.Sequential(Residual(), Residual())
    model = nn.Sequential(nn.Conv2d(3, 8, 3), stage, nn.Flatten(), nn.Linear(8 * 36, 10))
    return model.eval(), torch.randn(2, 3, 8, 8)


def every_kind_of_key():
    """Its arithmetic is exact, so that every machine records the same."""
    double, split = Function(lambda x: x * 2), Function(lambda x: (x.bfloat16(), x.argmax(1)))

    def forward(x):
        half, best = split(double(double(x)))
        return {"half": half, "best": best, "cache": object()}

    model = Function(forward)
    model.add_module("a#1", double)
    model.split = split
    return model, torch.arange(6.0).reshape(2, 3)


def chain(*functions):
    return nn.Sequential(*map(Function, functions))


def scaled(model, path, factor=1.02):
    port = copy.deepcopy(model)
    port.get_submodule(path).weight.data *= factor
    return port


def weighted(model):
    return [path for path, module in model.named_modules() if hasattr(module, "weight")]


def export(model, inputs, path, **settings):
    names = list(inputs) if isinstance(inputs, dict) else ["x"]
    args = tuple(inputs.values()) if isinstance(inputs, dict) else (inputs,)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, args, path, input_names=names, dynamo=False, **settings)
    return path
