"""Sparse gradients, and the full values of 16-bit weights."""

import torch

from layerwise._rules.precision import join_weight
from tests.support import oracle


def full_value(optimizer):
    def value_of(param):
        remainder = optimizer.state[param].get("weight_remainder")
        return oracle.as_array(join_weight(param.detach(), remainder))

    return value_of


def sparse(rows, values, table):
    indices = torch.tensor([rows], dtype=torch.int64, device=table.device)
    with torch.sparse.check_sparse_tensor_invariants(False):  # as an argument, torch 2.11 warns
        return torch.sparse_coo_tensor(indices, values.to(table), table.shape)


def random_gradient(table, rows, scale=1.0):
    return sparse(rows, scale * torch.randn(len(rows), table.shape[1]), table)
