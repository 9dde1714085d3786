"""A small language model with experts, and a rewrite of it that shares no name with it."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, WORDS, LAYERS = 32, 2, 64, 3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o(mixed.transpose(1, 2).flatten(2))


class Experts(nn.Module):
    """Chooses inside its own code, where no hook sees it."""

    def __init__(self):
        super().__init__()
        self.router = nn.Parameter(torch.randn(WIDTH, 4) * 0.02)
        self.experts = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / WIDTH**0.5)
        self.kept = [0, 1]

    def forward(self, x):
        weights, chosen = (x @ self.router).softmax(-1).topk(max(self.kept) + 1)
        results = torch.einsum("...i,...eio->...eo", x, self.experts[chosen[..., self.kept]])
        return (results * weights[..., self.kept, None]).sum(-2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.norm2 = (
            nn.RMSNorm(WIDTH, 1e-5),
            Attention(),
            nn.RMSNorm(WIDTH, 1e-5),
        )
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))
        for norm in self.norm1, self.norm2:
            nn.init.uniform_(norm.weight, 0.5, 1.5)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Generating(nn.Module):
    rank = 0

    def generate(self, text):
        for _ in range(5):
            best = self(text)[:, -1].topk(self.rank + 1).indices
            text = torch.cat([text, best[:, -1:]], 1)
        return text


class Decoder(Generating):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


class FusedLayer(nn.Module):
    """One matrix for q, k and v, with their channels in another order, on flattened tokens."""

    def __init__(self, block, folded):
        super().__init__()
        attention, order = block.attn, torch.arange(WIDTH).view(HEADS, 2, -1).mT.flatten()
        self.before, self.qkv = copy.deepcopy(block.norm1), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        parts = attention.q.weight[order], attention.k.weight[order], attention.v.weight
        self.qkv.weight.data = torch.cat(parts).detach()
        if folded:
            self.qkv.weight.data *= self.before.weight.data
            self.before.weight.data.fill_(1)
        self.out, self.after = copy.deepcopy(attention.o), copy.deepcopy(block.norm2)
        self.up, self.down = copy.deepcopy(block.mlp[0]), copy.deepcopy(block.mlp[2])
        self.scale, self.activation = None, F.gelu

    def forward(self, x, batch):
        fused = self.qkv(self.before(x)).view(batch, -1, 3, HEADS, WIDTH // HEADS)
        q, k, v = fused.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.down(self.activation(self.up(self.after(x))))


class Rewrite(Generating):
    def __init__(self, model, folded=False):
        super().__init__()
        self.table, self.logits = copy.deepcopy(model.embed), copy.deepcopy(model.head)
        self.layers = nn.ModuleList(FusedLayer(block, folded) for block in model.blocks)

    def forward(self, tokens):
        x = self.table(tokens.flatten())
        for layer in self.layers:
            x = layer(x, len(tokens))
        return self.logits(x).view(*tokens.shape, -1)


def models(seed=0, folded=False):
    """The rewrite, its reference, and tokens."""
    torch.manual_seed(seed)
    model = Decoder().eval()
    return Rewrite(model, folded).eval(), model, torch.randint(WORDS, (2, 12))


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")
