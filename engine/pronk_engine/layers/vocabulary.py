"""Token embeddings and the output head."""

import torch.nn.functional as F
from torch import Tensor

from pronk_engine.weights.reader import Weights
from pronk_kernels.gemm.dense import float32_linear


class Vocabulary:
    """Every rank holds the whole embedding, which saves a collective a step, and its own rows of the head."""

    def __init__(self, size: int, hidden: int, embedding: Weights, head: Weights | None) -> None:
        """`head` is None if it is tied to the embedding."""
        self.size = size
        self.group = embedding.group
        self.embedding = embedding.tensor(embedding.piece("weight", (size, hidden)))
        self.width = -(-size // self.group.size)
        self.first = self.group.rank * self.width
        rows = range(size)[self.first :][: self.width]
        if head is None:
            self.head = self.embedding[rows.start : rows.stop]
        else:
            self.head = head.tensor(head.piece("weight", (size, hidden), rows))

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.embedding)

    def logits(self, x: Tensor) -> Tensor:
        """[rows, width] in float32, for this rank's tokens, from id `first` on. Past the last token is padding."""
        logits = float32_linear(x[:, : self.head.shape[1]], self.head)
        if missing := self.width - logits.shape[1]:
            logits = F.pad(logits, (0, missing))
        return logits

    def gather(self, logits: Tensor) -> Tensor:
        """[rows, size] from every rank's `logits`."""
        return self.group.all_gather(logits)[:, : self.size]
