"""Expert parallelism for dropless.MoE in your own model and loop, with FSDP for everything else.

Run it on GPUs, or on a CPU:  torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import dropless
from dropless.parallel import shard_experts

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)  # The same whole model on every rank, of which each then keeps its part.
layer = dropless.MoE(64, 128, num_experts=4 * ranks, top_k=2, shared_experts=1, bias_rate=1e-3)
model = nn.Sequential(nn.Linear(16, 64), layer, nn.Linear(64, 16)).to(device)

experts = shard_experts(model, dist.group.WORLD)
fully_shard(model, ignored_params=experts)
# FSDP's parameters are DTensors and the experts are not, so they go in separate groups.
others = [parameter for parameter in model.parameters() if parameter not in experts]
optimizer = torch.optim.AdamW([{"params": others}, {"params": list(layer.experts.parameters())}], lr=3e-3)

torch.manual_seed(1 + rank)  # Each rank has its own data.
for step in range(1, 61):
    x = torch.randn(256, 16, device=device)
    loss = nn.functional.mse_loss(model(x), x.sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    load = dropless.update_balance(model, dist.group.WORLD)["1"].tokens_per_expert
    if rank == 0 and step % 20 == 0:
        print(f"step {step}: loss {loss.item():.4f}, tokens per expert {load.tolist()}")

dist.destroy_process_group()
