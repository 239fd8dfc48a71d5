"""The prefixes of all items' semantic ids."""

import numpy as np

from tpurec.generative import DEPTH


class Trie:
    """Nodes are numbered level by level from the root, 0, and within a level by their prefix.

    Attributes:
        item_tokens: [items, 3]. Each level has a run of `codebook_size` tokens.
        offsets: a node's children are the nodes from its offset up to the next one's.
        tokens: each node's own token.
        levels: where the nodes of each level begin, the root's aside, and where the last ends.
        items: the item of each node of the last level.
    """

    def __init__(self, codes: np.ndarray, codebook_size: int) -> None:
        if codes.min() < 0 or codes.max() >= codebook_size:
            raise ValueError("its semantic ids lie outside their codebooks")
        self.codebook_size, self.levels = codebook_size, [1]
        self.item_tokens = (codes + codebook_size * np.arange(DEPTH)).astype(np.int32)
        self._paths = np.empty_like(self.item_tokens)
        nodes, parents, tokens = np.zeros(len(codes), np.int64), [], [np.zeros(1, np.int32)]
        for depth in range(DEPTH):
            edges, nodes = np.unique(nodes * codebook_size + codes[:, depth], return_inverse=True)
            self._paths[:, depth] = nodes = nodes + self.levels[-1]
            self.levels.append(self.levels[-1] + len(edges))
            parents.append(edges // codebook_size)
            tokens.append(edges % codebook_size + depth * codebook_size)
        if len(edges) < len(codes):
            raise ValueError("some of its items have the same semantic id")
        inner = np.arange(self.levels[-2] + 1)
        self.offsets = 1 + np.searchsorted(np.concatenate(parents), inner).astype(np.int32)
        self.tokens, self.items = np.concatenate(tokens).astype(np.int32), np.argsort(nodes)
        self._sizes = np.bincount(self._paths.ravel())

    def offsets_above(self, depth: int) -> np.ndarray:
        """Those of the parents of a level's nodes, counted from its first."""
        start, stop = [0, *self.levels][depth : depth + 2]
        return self.offsets[start : stop + 1] - self.levels[depth]

    def exhausted(self, users: int, owners: np.ndarray, items: np.ndarray) -> np.ndarray:
        """For each user a bit for each node, which is set if they have had all its items."""
        width = -(-len(self.tokens) // 8)
        places = (8 * width * owners[:, None] + self._paths[items]).ravel()
        places, counts = np.unique(places, return_counts=True)
        places = places[counts == self._sizes[places % (8 * width)]]
        bits = np.zeros(users * width, np.uint8)
        np.bitwise_or.at(bits, places // 8, (1 << places % 8).astype(np.uint8))
        return bits.reshape(users, width)
