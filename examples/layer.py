"""Train a MoE layer in a loop of your own, and watch balancing even out the experts' load."""

import torch

import dropless

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
layer = dropless.MoE(64, 32, 8, 2, normalize=True, aux_loss=0.01, bias_rate=0.002, device=device)
optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-3)
shared_direction = torch.randn(64, device=device)  # makes some experts popular

for step in range(1, 201):
    x = torch.randn(4, 128, 64, device=device) + shared_direction
    loss = (layer(x) - x.tanh()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    (figures,) = dropless.update_balance(layer).values()
    if step == 1 or step % 50 == 0:
        print(f"step {step:3}  loss {loss.item():.3f}  tokens per expert {figures.tokens_per_expert.tolist()}")
