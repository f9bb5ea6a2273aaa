"""A program that runs the experts' Triton kernels in Triton's interpreter, beside torch's products.

It needs TRITON_INTERPRET=1 before Triton is imported. Its argument is the kernels' file, which it
loads without the package, as that would take most of its time.
"""

import importlib.util
import sys

import numpy as np
import torch

spec = importlib.util.spec_from_file_location("expert_kernels", sys.argv[1])
kernels = importlib.util.module_from_spec(spec)
spec.loader.exec_module(kernels)

rng = np.random.default_rng(0)
torch.manual_seed(0)
for case in range(12):
    counts = rng.choice([0, 0, 1, 31, 128, 129, 260], size=rng.integers(1, 7)).tolist()
    counts[rng.integers(len(counts))] += 1
    inputs, outputs = rng.choice([8, 24, 136], size=2).tolist()
    rows = torch.randn(sum(counts), inputs).half().requires_grad_()
    weights = torch.randn(len(counts), inputs, outputs).half()
    if case % 2:
        weights = weights.mT.contiguous().mT
    weights.requires_grad_()
    d_output = torch.randn(outputs, len(rows)).half().T
    ours = kernels.grouped_mm(rows, weights, offs=torch.tensor(counts).cumsum(0).int())
    parts = zip(rows.float().split(counts), weights.float(), strict=True)
    plain = torch.cat([part @ weight for part, weight in parts]).half()
    found, expected = (
        [output, *torch.autograd.grad(output, (rows, weights), d_output)]
        for output in (ours, plain)
    )
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)
print("equal")
