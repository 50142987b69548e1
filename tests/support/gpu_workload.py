"""Run as a module under compute-sanitizer: a few steps through every path of the CUDA kernels."""

import torch

from layerwise._backends.cuda import Tuning
from tests.support.cases import CASES, FUSED_CASES, give_gradients, make_params
from tests.support.tensors import random_gradient


def exercise(device, chunk):
    shapes = [(3 * chunk + 1,), (0,), (5,), (chunk,)]
    for name, case in CASES.items():
        for max_grad_norm in (None, 1.0):
            dtypes = (torch.float32, torch.bfloat16, torch.float16)
            dense = [param for dtype in dtypes for param in make_params(shapes, device, dtype)]
            dense.append(torch.randn(chunk + 2, device=device)[1:].requires_grad_())  # misaligned
            give_gradients(dense)
            groups = [{"params": dense}]
            if name in FUSED_CASES:
                tables = [make_params([(6, 131)], device, dtype)[0] for dtype in dtypes]
                for table in tables:
                    table.grad = random_gradient(table, [5, 0, 6, 5, -1, 2])  # two are outside
                groups.append({"params": tables, "rowwise": True})
            optimizer = case.make(groups, max_grad_norm=max_grad_norm, backend="fused")
            for _ in range(2):
                optimizer.step()
            assert optimizer.backends_in_use == ("cuda",)


if __name__ == "__main__":
    exercise("cuda", Tuning().chunk)
    torch.cuda.synchronize()
