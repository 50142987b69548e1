"""Matrix factorisation on generated ratings: row-wise tables that step inside the backward pass.

A step costs in proportion to the rows in the batch, however large the tables are.
"""

import torch
from torch import Tensor, nn

import layerwise

USERS, ITEMS, WIDTH = 2000, 500, 8
STEPS, BATCH_SIZE = 400, 4096


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users = nn.Embedding(USERS, WIDTH, sparse=True)
        self.items = nn.Embedding(ITEMS, WIDTH, sparse=True)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.head(self.users(users) * self.items(items)).squeeze(1)


def main() -> None:
    torch.manual_seed(0)
    true_ratings = 3 + torch.randn(USERS, 3) @ torch.randn(3, ITEMS) / 2
    model = Recommender()
    groups = [
        {"params": [model.users.weight, model.items.weight], "rowwise": True},
        {"params": model.head.parameters(), "adapt": False},
    ]
    optimizer = layerwise.LAMB(groups, lr=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    handle = layerwise.step_in_backward(optimizer)

    print(f"predicting the mean: RMSE {true_ratings.std():.3f}")
    for step in range(1, STEPS + 1):
        users, items = torch.randint(USERS, (BATCH_SIZE,)), torch.randint(ITEMS, (BATCH_SIZE,))
        loss = nn.functional.mse_loss(model(users, items), true_ratings[users, items])
        loss.backward()  # this steps, and frees the gradients
        scheduler.step()
        if step % 100 == 0:
            print(f"step {step}: RMSE {loss.sqrt():.3f}")
    handle.remove()


if __name__ == "__main__":
    main()
