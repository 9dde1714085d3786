"""Find the one layer of a ported transformer that uses the wrong GELU."""

import copy

import torch
from torch import nn

import tensormatch as tm

torch.manual_seed(0)
blocks = [nn.TransformerEncoderLayer(64, 4, 128, activation=nn.GELU()) for _ in range(4)]
reference = nn.Sequential(*blocks).eval()
tokens = torch.randn(16, 2, 64)

port = copy.deepcopy(reference)
port[2].activation = nn.GELU(approximate="tanh")

print("In float32, the error jumps at the faulty layer:")
print(tm.compare_models(port, reference, tokens))

print("\nIn bfloat16, rounding hides it:")
print(tm.compare_models(port.bfloat16(), reference, tokens, recheck=None))

print("\nSo by default both run again in float32, with equally rounded weights:")
print(tm.compare_models(port, reference, tokens))
