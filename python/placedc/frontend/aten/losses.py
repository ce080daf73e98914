"""The negative log-likelihood, which with log-softmax makes cross entropy."""

from placedc import dtypes
from placedc.frontend.aten.indexing import checked
from placedc.frontend.aten.table import Call, aten, lowers
from placedc.frontend.value import Value, as_value, where

# PyTorch's numbers for reduction="none" and "mean"; the third is "sum".
NONE, MEAN = 0, 1


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    call: Call, scores: Value, labels: Value, weight: Value | None, reduction: int, ignore_index: int
) -> tuple[Value, Value]:
    scores = scores.move(min(scores.ndim - 1, 1), -1)
    labels = labels.cast(dtypes.INT64).reshape(scores.shape[:-1])
    counted = labels.ne(ignore_index)
    labels = checked(call, where(counted, labels, 0), scores.shape[-1])
    losses = -scores.gather(labels, batch=labels.ndim).wide()
    weights = counted.cast(losses.dtype)
    if weight is not None:
        weights = where(counted, weight.gather(labels).cast(losses.dtype), 0)
        losses *= weights
    losses = where(counted, losses, 0)
    if reduction == NONE:
        return losses, as_value(0, losses.dtype) if labels.ndim else weights
    total, total_weight = (x.reduce("sum", range(x.ndim)) for x in (losses, weights))
    return total / total_weight if reduction == MEAN else total, total_weight
