"""A regression on numeric features, with early stopping."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PATIENCE = 5


class Regressor(nn.Module):
    def __init__(self, features, sizes=(1024, 512, 256)):
        super().__init__()
        self.hidden = nn.ModuleList(map(nn.Linear, (features, *sizes), sizes))
        self.dropout = nn.Dropout(0.1)
        self.output = nn.Linear(sizes[-1], 1)

    def forward(self, x):
        for layer in self.hidden:
            x = self.dropout(torch.relu(layer(x)))
        return self.output(x).squeeze(1)


def run_epoch(model, batches, optimizer=None):
    model.train(optimizer is not None)
    total = 0.0
    for x, y in batches:
        with torch.set_grad_enabled(optimizer is not None):
            loss = nn.functional.mse_loss(model(x.to(DEVICE)), y.to(DEVICE))
        if optimizer:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        total += loss.item() * len(x)
    return total / len(batches.dataset)


features = torch.randn(100_000, 90)
targets = features[:, 0] * features[:, 1] + features[:, 2].sin() + 0.1 * torch.randn(100_000)
train_set, held_out = random_split(TensorDataset(features, targets), [0.9, 0.1])
train_loader = DataLoader(train_set, batch_size=128, shuffle=True)
held_out_loader = DataLoader(held_out, batch_size=512)

model = Regressor(features.shape[1]).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
best, best_epoch = float("inf"), 0
for epoch in range(100):
    train_error = run_epoch(model, train_loader, optimizer)
    error = run_epoch(model, held_out_loader)
    print(f"epoch {epoch}: train {train_error:.4f}, held out {error:.4f}")
    if error < best:
        best, best_epoch = error, epoch
        torch.save(model.state_dict(), "regressor.pt")
    elif epoch - best_epoch >= PATIENCE:
        break
