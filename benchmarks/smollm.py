"""A Llama rewritten in the style of gpt-fast, which shares no name with that of Transformers.

It has one matrix for q, k and v, interleaved rotary embeddings, and all tokens on one axis.
"""

import torch
from torch import nn
from torch.nn import functional as F


def linear(weight):
    layer = nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone())
    return layer


class RMSNorm(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.gain, self.epsilon = (
            nn.Parameter(source.weight.detach().clone()),
            source.variance_epsilon,
        )

    def forward(self, x):
        return F.rms_norm(x.float(), self.gain.shape, None, self.epsilon).type_as(x) * self.gain


class Attention(nn.Module):
    def __init__(self, source):
        super().__init__()
        config, self.width = source.config, source.head_dim
        self.heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        self.theta = config.rope_parameters["rope_theta"]
        query, key = map(self.interleaved, (source.q_proj.weight, source.k_proj.weight))
        self.wqkv = linear(torch.cat([query, key, source.v_proj.weight]))
        self.wo = linear(source.o_proj.weight)

    def interleaved(self, weight):
        return weight.unflatten(0, (-1, 2, self.width // 2)).transpose(1, 2).flatten(0, 2)

    def rotated(self, x):
        rates = self.theta ** (-torch.arange(0, self.width, 2) / self.width)
        angles = torch.arange(x.shape[2])[:, None] * rates
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        turned = pairs * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(-2).type_as(x)

    def forward(self, x, batch):
        fused = self.wqkv(x).view(batch, -1, sum(self.heads), self.width).transpose(1, 2)
        query, key, value = fused.split(self.heads, 1)
        mixed = F.scaled_dot_product_attention(
            self.rotated(query), self.rotated(key), value, is_causal=True, enable_gqa=True
        )
        return self.wo(mixed.transpose(1, 2).reshape(len(x), -1))


class FeedForward(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.w13 = linear(torch.cat([source.gate_proj.weight, source.up_proj.weight]))
        self.w2, self.activation = linear(source.down_proj.weight), F.silu

    def forward(self, x):
        gate, up = self.w13(x).chunk(2, -1)
        return self.w2(self.activation(gate) * up)


class Block(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.attention_norm = RMSNorm(source.input_layernorm)
        self.attention = Attention(source.self_attn)
        self.ffn_norm = RMSNorm(source.post_attention_layernorm)
        self.feed_forward = FeedForward(source.mlp)

    def forward(self, x, batch):
        x = x + self.attention(self.attention_norm(x), batch)
        return x + self.feed_forward(self.ffn_norm(x))


class FastLlama(nn.Module):
    def __init__(self, source):
        super().__init__()
        table = source.model.embed_tokens.weight.detach().clone()
        self.tok_embeddings = nn.Embedding.from_pretrained(table, freeze=False)
        self.blocks = nn.ModuleList(map(Block, source.model.layers))
        self.norm, self.output = RMSNorm(source.model.norm), linear(source.lm_head.weight)
        self.eval()

    def forward(self, tokens):
        x = self.tok_embeddings(tokens.flatten())
        for block in self.blocks:
            x = block(x, len(tokens))
        return self.output(self.norm(x)).view(*tokens.shape, -1)
