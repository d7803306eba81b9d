"""The decoder-only Transformer of every family."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dropless.kernels.cross_entropy import IGNORED, linear_cross_entropy
from dropless.messages import DroplessError
from dropless.models.attention import GroupedQueryAttention, LatentAttention
from dropless.models.config import ModelConfig
from dropless.models.kv_cache import KVCache
from dropless.models.positions import AttentionInputs, attention_inputs
from dropless.moe import FeedForward, MoE
from dropless.torch_private import has_hooks


def _unchanged(x: Tensor) -> Tensor:
    return x


class Block(nn.Module):
    """Attention, then either `moe` or a dense `feed_forward`; the other is None.

    Seams: `gather` and `scatter` stand before and after attention and the dense feed-forward, for activations
    that are split by tokens between blocks. The MoE takes the tokens as they come.
    """

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.gather: Callable[[Tensor], Tensor] = _unchanged
        self.scatter: Callable[[Tensor], Tensor] = _unchanged
        self.attention_norm = nn.RMSNorm(config.dim, config.norm_eps)
        self.attention = (
            LatentAttention(config) if config.kv_lora_rank else GroupedQueryAttention(config, config.uses_rope(layer))
        )
        self.feed_forward_norm = nn.RMSNorm(config.dim, config.norm_eps)
        self.moe = _moe(config) if config.is_moe(layer) else None
        self.feed_forward = None if config.is_moe(layer) else FeedForward(config.dim, config.hidden_dim)

    def forward(self, x: Tensor, inputs: AttentionInputs) -> Tensor:
        x = x + self.scatter(self.attention(self.gather(self.attention_norm(x)), inputs))
        normed = self.feed_forward_norm(x)
        if self.feed_forward is not None:
            return x + self.scatter(self.feed_forward(self.gather(normed)))
        assert self.moe is not None
        return x + self.moe(normed, token_mask=inputs.token_mask)


def _moe(config: ModelConfig) -> MoE:
    return MoE(
        config.dim,
        config.expert_dim,
        config.num_experts,
        config.top_k,
        shared_experts=config.shared_experts,
        score=config.score,
        normalize=config.normalize,
        route_scale=config.route_scale,
        weight_before_experts=config.weight_before_experts,
        groups=config.groups,
        top_groups=config.top_groups,
        group_score=config.group_score,
        aux_loss=config.aux_loss,
        z_loss=config.z_loss,
        bias_rate=config.bias_rate,
    )


class Transformer(nn.Module):
    """Its values come from `dropless.models.build`. With tied embeddings, `output` is None.

    `forward` only composes public pieces, so a pipeline stage can run some of them and delete the rest.
    Seam: `gather` stands between the final norm and the output projection.
    """

    reads_weights_of = ("output",)  # tells `convert` that the loss does not call it

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.gather: Callable[[Tensor], Tensor] = _unchanged
        self.embedding = nn.Embedding(config.vocab_size, config.dim, padding_idx=config.pad_token_id)
        self.layers = nn.ModuleDict({str(layer): Block(config, layer) for layer in range(config.n_layers)})
        self.norm = nn.RMSNorm(config.dim, config.norm_eps)
        self.output = None if config.tie_embeddings else nn.Linear(config.dim, config.vocab_size, bias=False)

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        *,
        document_ids: Tensor | None = None,
        token_mask: Tensor | None = None,
        loss_chunks: int | None = None,
    ) -> Tensor:
        """Logits [B, S, vocab_size] for tokens [B, S]; or, given each token's label, the summed cross-entropy.

        Labels are not shifted here, and those of -100 are ignored. `token_mask` leaves tokens out of expert
        balancing, not out of attention.
        """
        if labels is not None and (
            labels.shape != tokens.shape or labels.is_floating_point() or labels.dtype == torch.bool
        ):
            raise DroplessError(
                f"labels are {labels.dtype} {list(labels.shape)}; they must be integers of the tokens' shape, "
                f"{list(tokens.shape)}. The model takes no attention mask: use document_ids"
            )
        x = self.hidden_states(tokens, document_ids=document_ids, token_mask=token_mask)
        if labels is None:
            return self.logits(x)
        if self.output is None or (type(self.output) is nn.Linear and not has_hooks(self.output)):
            return self.loss(x, labels, chunks=loss_chunks)
        # The chunked loss reads the weight alone, which would bypass an adapter, a hook or the module's own FSDP.
        logits = self.logits(x).flatten(0, 1).float()
        return F.cross_entropy(logits, labels.flatten().long(), ignore_index=IGNORED, reduction="sum")

    def hidden_states(
        self,
        tokens: Tensor,
        *,
        document_ids: Tensor | None = None,
        token_mask: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """The last block's output [B, S, dim]."""
        if tokens.dim() != 2:
            raise DroplessError(f"tokens have shape {list(tokens.shape)}; the model takes [batch, sequence]")
        if document_ids is not None and (document_ids.shape != tokens.shape or cache is not None):
            raise DroplessError(f"document_ids must have the tokens' shape, {list(tokens.shape)}, and need no cache")
        inputs = attention_inputs(self.config, tokens, document_ids, token_mask=token_mask, cache=cache)
        x = self.embedding(tokens)
        for block in self.layers.values():
            x = block(x, inputs)
        if cache is not None:
            cache.length += tokens.shape[1]
        return x

    @property
    def output_weight(self) -> Tensor:
        return (self.embedding if self.output is None else self.output).weight

    def logits(self, x: Tensor) -> Tensor:
        x = self.gather(self.norm(x))
        return F.linear(x, self.embedding.weight) if self.output is None else self.output(x)

    def loss(
        self,
        x: Tensor,
        labels: Tensor,
        *,
        chunks: int | None = None,
        scale: Tensor | None = None,
        gradient_sum: Tensor | None = None,
        first_row: int = 0,
        combine_lse: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Final norm, projection and summed cross-entropy. The options are `linear_cross_entropy`'s."""
        return linear_cross_entropy(
            self.gather(self.norm(x)),
            self.output_weight,
            labels,
            chunks=chunks,
            scale=scale,
            gradient_sum=gradient_sum,
            first_row=first_row,
            combine_lse=combine_lse,
            vocab_size=self.config.vocab_size,
        )
