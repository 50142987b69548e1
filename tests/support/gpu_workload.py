"""Run as a module under compute-sanitizer: a few steps through every path of the CUDA kernels."""

import torch

from layerwise._backends import selection
from tests.gpu_check.rehearsal import IS_REHEARSAL
from tests.support.cases import CASES, FUSED_CASES, give_gradients, make_params
from tests.support.tensors import random_gradient

# Two of these are outside the table. On the CPU, as in a rehearsal, the host would refuse them.
ROWS = [5, 0, 5, 2] if IS_REHEARSAL else [5, 0, 6, 5, -1, 2]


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
                    table.grad = random_gradient(table, ROWS)
                groups.append({"params": tables, "rowwise": True})
            optimizer = case.make(groups, max_grad_norm=max_grad_norm, backend="fused")
            for _ in range(2):
                optimizer.step()
            assert optimizer.backends_in_use == ("cuda",)


def exercise_long_arguments(device):
    """Too many gradients for the kernel that takes 4 KB of arguments."""
    params = make_params([(3,)] * 600, device)
    give_gradients(params)
    for name in ("lars", "lamb"):
        optimizer = CASES[name].make(params, backend="fused")
        optimizer.step()
        assert optimizer.backends_in_use == ("cuda",)


if __name__ == "__main__":
    exercise("cuda", selection.fused_backend(torch.device("cuda", 0)).tuning.chunk)
    exercise_long_arguments("cuda")
    torch.cuda.synchronize()
    print("Every path of the kernels has run")
