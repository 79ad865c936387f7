"""The figures at each position, from the outputs of a source and a model."""

import numpy as np
import torch
from numpy.typing import NDArray

from requant._findings import PREDICTION

ROWS = 32  # at a time, since the sums are in f64


def _log_probabilities(logits: torch.Tensor) -> torch.Tensor:
    return logits.double().log_softmax(-1)


def predictions(
    source: torch.Tensor, model: torch.Tensor, targets: torch.Tensor
) -> tuple[NDArray[np.void], NDArray[np.void]]:
    """Of the source and of the model, from their logits [positions, vocabulary]."""
    found = np.zeros((2, len(targets)), PREDICTION)
    for first in range(0, len(targets), ROWS):
        rows = slice(first, first + ROWS)
        p, q = _log_probabilities(source[rows]), _log_probabilities(model[rows])
        # Some models rule a token out with a logit of minus infinity.
        kl = torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum(-1).clamp(min=0)
        found["kl"][1, rows] = torch.where(kl.isfinite(), kl, torch.nan).numpy()
        in_head = targets[rows] < p.shape[1]
        for lane, each in enumerate((p, q)):
            likelihoods = each.gather(1, (targets[rows] * in_head)[:, None])[:, 0]
            found["log_likelihood"][lane, rows] = likelihoods.where(in_head, -torch.inf).numpy()
            found["top"][lane, rows] = each.argmax(-1).numpy()
    return found[0], found[1]


def cosines(source: torch.Tensor, model: torch.Tensor) -> NDArray[np.float64]:
    """Along the last axis. Equal vectors give exactly 1."""
    a, b = source.flatten(0, -2).double(), model.flatten(0, -2).double()
    found = torch.nn.functional.cosine_similarity(a, b, dim=-1, eps=1e-300).clamp(-1, 1)
    is_same = (a == b).all(-1) & found.isfinite()
    return np.asarray(torch.where(is_same, 1, found).numpy())


def squared_drifts(source: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """For each token, as a fraction of the source's squared norm."""
    signal = source.norm(dim=-1).double().square()
    noise = (model - source).norm(dim=-1).double().square()
    return torch.where(signal == 0, (noise != 0).double(), noise / signal)
