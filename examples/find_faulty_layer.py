"""Find the layers of a ported transformer that use the wrong GELU and the wrong epsilon."""

import copy

import torch
from torch import nn

import tensormatch as tm

torch.manual_seed(0)
blocks = [nn.TransformerEncoderLayer(64, 4, 128, activation=nn.GELU()) for _ in range(4)]
reference = nn.Sequential(*blocks).eval()
tokens = torch.randn(16, 2, 64)

port = copy.deepcopy(reference)
port[1].norm2.eps = 1e-4
port[2].activation = nn.GELU(approximate="tanh")

print("In float32, one call names both faults:")
print(tm.compare_models(port, reference, tokens))

print("\nIn bfloat16, rounding hides them:")
print(tm.compare_models(port.bfloat16(), reference, tokens, recheck=None))

print("\nSo by default both run again in float32, with equally rounded weights:")
print(tm.compare_models(port, reference, tokens))
