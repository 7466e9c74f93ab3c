"""A small gated attention MIL for the embedding studies, which score thousands of bags.

Every bag draws on one table of patches, so each patch passes through the network once a step.
"""

import numpy as np
import torch
from torch import nn

from benchmarks import small_lesions

HIDDEN, STEPS = 32, 150


def train(patches, seed):
    """On the small-lesion benchmark's 400 bags. Returns a scorer of a table's bags."""
    torch.manual_seed(seed)
    table, rng = small_lesions.table_of(patches, "train"), np.random.default_rng(seed)
    bags = small_lesions.compose(patches["train_normal"], patches["train_tumour"], 400, rng)
    first, attention = nn.Linear(table.shape[1], 2 * HIDDEN), nn.Linear(HIDDEN, 2)

    def inputs(rows, bags):
        counts = np.stack([np.bincount(bag, minlength=len(rows)) for bag in bags])
        return torch.tensor((rows - table.mean(0)) / (table.std(0) + 1e-3)), torch.tensor(
            counts
        ).float()

    def logits(rows, counts):
        value, gate = first(rows).chunk(2, 1)
        weights, evidence = attention(value.tanh() * gate.sigmoid()).T
        weights = (weights - weights.max()).exp()
        return counts @ (weights * evidence) / (counts @ weights)

    learnt, labels = inputs(table, bags), (torch.arange(len(bags)) % 2).float()
    optimiser = torch.optim.AdamW([*first.parameters(), *attention.parameters()], 3e-3)
    for _ in range(STEPS):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits(*learnt), labels).backward()
        optimiser.step()
    return lambda rows, bags: logits(*inputs(rows, bags)).detach().numpy()
