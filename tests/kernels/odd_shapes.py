"""Small odd shapes for `make sanitize`, with few other kernels, since compute-sanitizer slows each one."""

import itertools
import os
import sys

import torch

import dropless
from dropless.messages import logger

# Tokens, dim, expert_dim, experts, top-k. The third sums its rows inside the weight gradient's kernel.
SHAPES = [(37, 8, 128, 2, 1), (129, 72, 136, 5, 3), (300, 72, 264, 5, 4), (17, 13, 7, 4, 2)]


def random(*shape):
    return torch.randn(shape).bfloat16().cuda().requires_grad_()


def run(tokens, dim, expert_dim, num_experts, top_k, routing):
    x, gate_up, down = (
        random(tokens, dim),
        random(num_experts, 2 * expert_dim, dim),
        random(num_experts, dim, expert_dim),
    )
    lowest, end = {"even": (0, num_experts), "one expert": (0, 1), "some skipped": (-1, num_experts)}[routing]
    ids = torch.randint(lowest, end, (tokens, top_k))
    sums = (gate_up.detach().float(), down.detach().float()) if routing == "one expert" else None
    options = {"live_pairs": int((ids >= 0).sum()), "gradient_sums": sums}
    dropless.apply_experts(x, gate_up, down, ids.cuda(), random(tokens, top_k), **options).backward(random(tokens, dim))
    assert x.grad.cpu().isfinite().all()


def refuse_stand_ins(record):
    assert "cannot run here" not in record.getMessage()
    return True


if __name__ == "__main__":
    logger.addFilter(refuse_stand_ins)
    for backend in sys.argv[1:] or ["triton", "hopper"]:
        os.environ["DROPLESS_BACKEND"] = backend
        for shape, routing in itertools.product(SHAPES, ["even", "one expert", "some skipped"]):
            run(*shape, routing)
        layer = dropless.MoE(72, 136, 5, 3, aux_loss=0.1, dtype=torch.bfloat16).cuda()
        layer(random(3, 43, 72)).backward(random(3, 43, 72))
        torch.cuda.synchronize()
        print(backend, "done")
