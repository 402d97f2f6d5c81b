"""Before: a plain script for one process, with a scheduler that steps once an epoch."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

x = torch.randn(250, 4, generator=torch.Generator().manual_seed(0))
y = (x[:, 0] * x[:, 1] > 0).long()
train_set, val_set = TensorDataset(x[:203], y[:203]), TensorDataset(x[203:], y[203:])

model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
torch.save(model.state_dict(), "start.pt")
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, weight_decay=0.001)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)

for epoch in range(5):
    model.train()
    for inputs, labels in DataLoader(train_set, batch_size=32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    scheduler.step()
    model.eval()
    with torch.no_grad():
        correct = sum((model(inputs).argmax(1) == labels).sum() for inputs, labels in DataLoader(val_set, 32))
    print(f"epoch {epoch}: accuracy {correct / len(val_set):.6f}")
torch.save(model.state_dict(), "weights.pt")
