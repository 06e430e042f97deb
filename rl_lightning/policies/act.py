"""The policy that predicts a chunk in one pass, and may average overlapping chunks."""

import torch
from torch import Tensor, nn

from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.act import ChunkTransformer
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.chunks import ChunkPolicy, advance


class TemporalEnsemble(nn.Module):
    """For each step, the mean of all the predictions for it so far, with weights ∝ exp(−decay·i) from the oldest on."""

    def __init__(self, horizon: int, decay: float) -> None:
        super().__init__()
        # Prediction i's part of a running mean: its weight over the sum of those up to it.
        shares = 1 / (decay * torch.arange(horizon, dtype=torch.float64)).exp().cumsum(0)
        self.shares = nn.Buffer(shares.to(torch.get_default_dtype()), persistent=False)

    def forward(self, chunk: Tensor, memory: Tensors, elapsed: Tensor) -> Tensors:
        """Add chunks [env, horizon, size], which start `elapsed` [env] steps after the last, to `mean` and `votes`."""
        mean, votes = (advance(memory[name], elapsed) for name in ("mean", "votes"))
        return {"mean": mean + self.shares[votes.long()] * (chunk - mean), "votes": votes + 1}


class TransformerPolicy(ChunkPolicy):
    """Decodes a latent of zero, so it is the same whether or not it is asked to be deterministic."""

    def __init__(
        self, spaces: Spaces, n_action_steps: int, network: ChunkTransformer, ensemble: TemporalEnsemble | None
    ) -> None:
        super().__init__(spaces, n_action_steps)
        self.network, self.ensemble = network, ensemble

    @property
    def lookahead(self) -> int:
        return len(self.network.times)

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        averaged = {"mean": (self.lookahead, self.spaces.action.size), "votes": (self.lookahead, 1)}
        return super().memory_shapes() | (averaged if self.ensemble else {})

    def predict(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        # Restored first, since each prediction has an action origin of its own.
        chunk = self.network.restore_actions(self.network(observation), observation)
        if self.ensemble is None:
            return chunk, memory
        memory = self.ensemble(chunk, memory, observation["elapsed"])
        return memory["mean"], memory
