"""Models that predict the next item of a history: SASRec and HSTU."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

INIT_STD = 0.02

_TIME_BUCKETS = 80
"""Each is about twice as long as the last: from 1/256 of a unit to centuries of nanoseconds."""


class SequentialModel(nn.Module):
    """What SASRec and HSTU share: the item table, which also scores the next item, and the loss.

    Inputs are [rows, length]. A row may hold several histories, one after the other, so that
    little of it is padding. `positions` count from 0 in each history, up to `max_history - 1`.
    Padding has position 0 and any item.

    Args:
        device: the item table's. With "meta", call `reset_items` after `tpurec.shard`.
    """

    def __init__(
        self,
        num_items: int,
        embedding_dim: int,
        max_history: int,
        num_heads: int,
        dropout: float,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        if min(num_items, embedding_dim, max_history, num_heads) < 1 or embedding_dim % num_heads:
            raise ValueError("Sizes must be 1 or more, and num_heads must divide embedding_dim.")
        self.items = nn.Embedding(num_items, embedding_dim, device=device)
        self.positions = nn.Embedding(max_history, embedding_dim)
        self.dropout, self.norm = nn.Dropout(dropout), nn.LayerNorm(embedding_dim)
        self.blocks = nn.ModuleList()
        nn.init.normal_(self.positions.weight, std=INIT_STD)
        self.reset_items()

    def reset_items(self) -> None:
        nn.init.normal_(self.items.weight, std=INIT_STD)

    def forward(
        self, items: Tensor, positions: Tensor | None = None, times: Tensor | None = None
    ) -> Tensor:
        """After each event, the vector whose products with `items.weight` score the next item.

        Without `positions`, each row is one history, with any padding at its end.
        """
        self._check(items, positions, times)
        places = torch.arange(items.shape[1], device=items.device)
        if positions is None:
            positions = places.expand_as(items)
        distances = places[:, None] - places
        is_visible = (distances >= 0) & (distances <= positions[:, :, None])
        context = self._context(is_visible[:, None], distances, times)
        rows = self.items(items) * math.sqrt(self.items.embedding_dim)
        states = self.dropout(rows + self.positions(positions))
        for block in self.blocks:
            states = block(states, *context)
        return self.norm(states)

    def _check(self, items: Tensor, positions: Tensor | None, times: Tensor | None) -> None:
        """Other shapes would broadcast, and give a wrong result."""
        shapes = [tuple(own.shape) for own in (items, positions, times) if own is not None]
        if items.dim() != 2 or any(shape != shapes[0] for shape in shapes):
            raise ValueError(f"Give all inputs one shape, [rows, length]. They have {shapes}.")
        if positions is None and items.shape[1] > (most := self.positions.num_embeddings):
            raise ValueError(
                f"The rows have {items.shape[1]} items, and max_history is {most}. Keep the "
                "latest, or give positions if a row holds several histories."
            )

    def _context(self, is_visible: Tensor, distances: Tensor, times: Tensor | None) -> tuple:
        """What each block takes beside the states."""
        raise NotImplementedError

    def loss(
        self,
        queries: Tensor,
        targets: Tensor,
        negatives: Tensor | None = None,
        log_q: Tensor | None = None,
    ) -> Tensor:
        """The mean cross entropy of `forward`'s result. A target of -1 marks padding.

        Args:
            negatives: items drawn with replacement, which stand for all others in the softmax.
            log_q: the logarithm of each one's chance in a draw.
        """
        if (negatives is None) != (log_q is None):
            raise ValueError("A sampled softmax needs both negatives and their log_q.")
        if negatives is not None and log_q is not None and negatives.shape != log_q.shape:
            raise ValueError("Give one log_q for each of the negatives.")
        if queries.shape[:-1] != targets.shape:
            raise ValueError(
                f"Give a target for each query: {tuple(queries.shape[:-1])}, not "
                f"{tuple(targets.shape)}."
            )
        queries, targets = queries.flatten(0, -2), targets.flatten()
        is_real, targets = targets >= 0, targets.clamp(min=0)
        positive = (queries * self.items(targets)).sum(1)
        if negatives is None or log_q is None:
            total = _logsumexp(queries @ self.items.weight.T)
        else:
            sampled = queries @ self.items(negatives).T - log_q - math.log(len(negatives))
            sampled = sampled.masked_fill(targets[:, None] == negatives, -1e30)
            total = torch.logaddexp(positive, _logsumexp(sampled))
        return (total - positive).where(is_real, 0).sum() / is_real.sum().clamp(min=1)


class SASRec(SequentialModel):
    """The self-attentive model of Kang and McAuley, ICDM 2018. It takes no times.

    Example:
        >>> import torch, tpurec
        >>> from tpurec.models import SASRec
        >>> model = tpurec.shard(SASRec(1000, 16), embeddings=["items"]).eval()
        >>> queries = model(torch.tensor([[3, 7, 5, 9]]), torch.tensor([[0, 1, 0, 1]]))
        >>> tpurec.top_k(queries[0, [1, 3]], model.items.weight, 10)[1].shape  # two histories
        torch.Size([2, 10])
    """

    def __init__(
        self,
        num_items: int,
        embedding_dim: int = 64,
        max_history: int = 50,
        num_layers: int = 2,
        num_heads: int = 2,
        dropout: float = 0.5,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(num_items, embedding_dim, max_history, num_heads, dropout, device)
        self.blocks.extend(
            _SelfAttention(embedding_dim, num_heads, dropout) for _ in range(num_layers)
        )

    def _context(self, is_visible: Tensor, distances: Tensor, times: Tensor | None) -> tuple:
        if times is not None:
            raise ValueError("SASRec takes no times. Leave them out, or use HSTU.")
        return (is_visible,)


class HSTU(SequentialModel):
    """The hierarchical sequential transduction unit of Zhai and others, ICML 2024.

    Its attention has a bias for the distance between two events and, with `times`, for the time
    between them. Times may have any unit, and need float64 or int64 if they count from 1970.

    Example:
        >>> import torch
        >>> from tpurec.models import HSTU
        >>> HSTU(1000, 16)(torch.tensor([[3, 7]]), times=torch.tensor([[0.0, 60.0]])).shape
        torch.Size([1, 2, 16])
    """

    def __init__(
        self,
        num_items: int,
        embedding_dim: int = 64,
        max_history: int = 50,
        num_layers: int = 2,
        num_heads: int = 2,
        dropout: float = 0.5,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(num_items, embedding_dim, max_history, num_heads, dropout, device)
        self.blocks.extend(
            _Transduction(embedding_dim, num_heads, max_history, dropout) for _ in range(num_layers)
        )

    def _context(self, is_visible: Tensor, distances: Tensor, times: Tensor | None) -> tuple:
        buckets = None
        if times is not None:
            gaps = (times[:, :, None] - times[:, None]).abs().float()
            buckets = (1.5 * (256 * gaps).log1p()).clamp(max=_TIME_BUCKETS - 1).long()[:, None]
        return is_visible, distances.clamp(0, self.positions.num_embeddings - 1), buckets


def _logsumexp(logits: Tensor) -> Tensor:
    """Compiled, torch's own would pass over the logits three more times for its maximum's sake."""
    largest = logits.detach().amax(1)
    return (logits - largest[:, None]).exp().sum(1).log() + largest


def _heads(joined: Tensor, num_heads: int) -> Tensor:
    """Queries, keys and values, each [rows, heads, length, width]."""
    return joined.unflatten(2, (3, num_heads, -1)).permute(2, 0, 3, 1, 4)


class _SelfAttention(nn.Module):
    """A block of SASRec: causal attention, and then a feed-forward network."""

    def __init__(self, width: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.num_heads, self.dropout = num_heads, nn.Dropout(dropout)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )

    def forward(self, states: Tensor, is_visible: Tensor) -> Tensor:
        queries, keys, values = _heads(self.project(states), self.num_heads)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, is_visible)
        states = states + self.dropout(self.output(mixed.transpose(1, 2).flatten(2)))
        return states + self.dropout(self.feed_forward(states))


class _Transduction(nn.Module):
    """A block of HSTU: attention with a SiLU in place of the softmax, whose result is gated."""

    def __init__(self, width: int, num_heads: int, max_history: int, dropout: float) -> None:
        super().__init__()
        self.num_heads, self.dropout = num_heads, nn.Dropout(dropout)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU())
        self.position_bias = nn.Parameter(torch.zeros(max_history))
        self.time_bias = nn.Parameter(torch.zeros(_TIME_BUCKETS))
        self.norm, self.output = nn.LayerNorm(width, eps=1e-6), nn.Linear(width, width)

    def forward(
        self, states: Tensor, is_visible: Tensor, distances: Tensor, buckets: Tensor | None
    ) -> Tensor:
        width = states.shape[2]
        gates, joined = self.project(states).split([width, 3 * width], 2)
        queries, keys, values = _heads(joined, self.num_heads)
        scores = queries @ keys.mT + self.position_bias[distances]
        if buckets is not None:
            scores = scores + self.time_bias[buckets]
        weights = functional.silu(scores).where(is_visible, 0) / len(self.position_bias)
        mixed = (weights @ values).transpose(1, 2).flatten(2)
        return states + self.output(self.dropout(self.norm(mixed) * gates))
