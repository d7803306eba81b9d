"""How a step is computed, apart from the ranks."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Execution:
    dtype: torch.dtype = torch.float32  # of the compute; masters are always fp32
    compile: bool = False
    compile_backend: str = "inductor"
    checkpointing: str = "none"  # or "selective", "full"
    selective_option: str = "2"  # "op", or N to recompute every Nth block
    loss_chunks: int | None = None
    reshard_after_forward: str = "default"  # or "always", "never"
    keep_gathered: bool = False  # in place of FSDP, shard only the masters' remainders and the optimizer's state
    offload: bool = False  # a frozen embedding that is only looked up lies in host memory
    dispatch: str = "auto"  # or "peer", "collective"
    even_load: bool | None = None  # lend copies of busy experts to idle ranks
    loan_cost: int | None = None  # the pairs that a loan must move to pay for its copy; by default, by the link
    timeout_seconds: int = 1800  # how long a GPU waits for its peers
    freeze: tuple[str, ...] = ()  # the names of the parameters that are not trained
    mtp_weight: float = 0.3  # of multi-token prediction's loss, which joins the gradient but not the reported loss
    cuda_graph: bool = False  # replay the microbatches where the layout allows, unless a user's Python must run in them
    sum_dtype: torch.dtype = torch.float32  # or `dtype`; of the gradient sums that FSDP does not own

    def lends(self, peer: bool) -> bool:
        """By default only under peer dispatch: with the collective one, the host would wait for each layer's plan."""
        return peer if self.even_load is None else self.even_load

    def recomputes(self, layer: int) -> bool:
        """Whether the backward pass repeats any of this block."""
        if self.checkpointing != "selective":
            return self.checkpointing == "full"
        return self.selective_option == "op" or (layer + 1) % int(self.selective_option) == 0
