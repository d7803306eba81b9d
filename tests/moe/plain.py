"""Routing and balancing as the papers write them."""

import torch


def plain_scores(logits, score):
    return logits.sigmoid() if score == "sigmoid" else logits.softmax(-1)


def plain_choice(logits, bias, top_k, score="softmax", groups=1, top_groups=1, group_score="top2", **_):
    grouped = (plain_scores(logits.detach(), score) + bias).unflatten(-1, (groups, -1))
    merit = grouped.sort(-1).values[..., -2 if group_score == "top2" else -1 :].sum(-1)
    allowed = merit >= merit.sort(-1).values[..., -top_groups, None]
    return torch.where(allowed[..., None], grouped, -torch.inf).flatten(-2).topk(top_k).indices


def plain_weights(logits, ids, score="softmax", normalize=False, route_scale=1.0, **_):
    weights = plain_scores(logits, score).gather(-1, ids)
    return route_scale * (weights / weights.sum(-1, keepdim=True) if normalize else weights)


def plain_aux_loss(logits, ids, score):
    """Equations 17 to 20 of the DeepSeek-V3 report, for one sequence."""
    (length, num_experts), top_k = logits.shape, ids.shape[1]
    scores = plain_scores(logits, score)
    fractions = ids.flatten().bincount(minlength=num_experts).double() * num_experts / (top_k * length)
    return (fractions * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()
