"""Stacking (Wolpert, 1992): weight several models' logits, on nodes that none was trained on."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import Bounds, minimize

from .task import Task


class StackingModel(NamedTuple):
    """logits = sum_m weights[m] * member_logits[m] + bias."""

    weights: np.ndarray  # shape (member_count,)
    bias: np.ndarray  # shape (class_count,)

    def combine_logits(self, member_logits: np.ndarray) -> np.ndarray:
        """Reduce shape (member_count, row_count, class_count) to (row_count, class_count)."""
        return np.asarray(np.tensordot(self.weights, member_logits, 1) + self.bias)


def compute_row_losses(task: Task, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each row's cross-entropy. `targets` are probabilities in the shape of `logits`."""
    target_tensor = torch.tensor(targets.astype(logits.dtype))
    return task.compute_row_losses(torch.tensor(logits), target_tensor).numpy()


def is_significant_improvement(loss_reductions: np.ndarray, z_threshold: float) -> bool:
    """Return True if the mean of per-row `loss_reductions` exceeds `z_threshold` standard errors.

    This is a one-sided paired z-test.
    """
    return bool(
        loss_reductions.mean() > z_threshold * loss_reductions.std() / len(loss_reductions) ** 0.5
    )


def match_logit_moments(
    logits: np.ndarray, reference_logits: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the (factor, shift) with which `factor * logits + shift` matches `reference_logits`.

    Both have one column per class. The match is in the column means and the total variance.
    """
    factor = float(np.sqrt(reference_logits.var(0).sum() / max(logits.var(0).sum(), 1e-12)))
    return factor, reference_logits.mean(0) - factor * logits.mean(0)


def fit_stacking_model(
    task: Task,
    member_logits: np.ndarray,
    targets: np.ndarray,
    *,
    prior_weights: np.ndarray,
    l2_strength: float,
    bias_l2_strength: float = 100.0,
    row_weights: np.ndarray | float = 1.0,
    min_weight: np.ndarray | float = 0.0,
    max_bias: float = np.inf,
    offset: np.ndarray | float = 0.0,
    device: torch.device | str = "cpu",
) -> StackingModel:
    """Fit the members' weights and a bias with L-BFGS-B, by minimizing

        sum_i row_weights[i] * cross_entropy(combined_logits[i] + offset, targets[i])
        + l2_strength / 2 * ||weights - prior_weights||^2 + bias_l2_strength / 2 * ||bias||^2

    Args:
        task: Defines the cross-entropy.
        member_logits: Shape (member_count, row_count, class_count).
        targets: Class probabilities, shape (row_count, class_count).
        prior_weights: The initial weights and the center of their penalty, shape (member_count,).
        l2_strength: The strength of the penalty on the weights.
        bias_l2_strength: The strength of the penalty on the bias.
        row_weights: A scalar, or one value per row.
        min_weight: The lower bound on the weights: a scalar, or one value per member.
        max_bias: The bound on the bias's magnitude.
        offset: A fixed term of the logits, which the returned model does not include.
        device: Where the loss is computed, in float64.
    """
    member_count, row_count, class_count = member_logits.shape

    def to_tensor(array: np.ndarray | float) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.float64, device=device)

    flat_logits = to_tensor(member_logits.reshape(member_count, -1))
    target_tensor = to_tensor(targets)
    offset_tensor = to_tensor(offset)
    weight_by_row = to_tensor(row_weights).expand(row_count)
    # The parameter vector is the weights, followed by the bias.
    prior = np.concatenate([prior_weights, np.zeros(class_count)])
    l2_strengths = np.repeat([l2_strength, bias_l2_strength], [member_count, class_count])
    lower_bounds = np.append(
        np.broadcast_to(min_weight, member_count), np.full(class_count, -max_bias)
    )
    upper_bounds = np.repeat([np.inf, max_bias], [member_count, class_count])

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = to_tensor(parameters).split([member_count, class_count])
        logits = (weights @ flat_logits).view(row_count, class_count) + (bias + offset_tensor)
        loss = task.compute_row_losses(logits, target_tensor) @ weight_by_row
        residuals = (task.compute_probabilities(logits) - target_tensor) * weight_by_row[:, None]
        loss_and_gradient = (
            torch.cat([loss[None], flat_logits @ residuals.ravel(), residuals.sum(0)]).cpu().numpy()
        )
        penalty_gradient = l2_strengths * (parameters - prior)
        penalty = penalty_gradient @ (parameters - prior) / 2
        return loss_and_gradient[0] + penalty, loss_and_gradient[1:] + penalty_gradient

    optimizer_result = minimize(
        compute_loss_and_gradient,
        prior,
        jac=True,
        bounds=Bounds(lower_bounds, upper_bounds),
        options={"maxiter": 60, "ftol": 1e-7},
    )
    return StackingModel(optimizer_result.x[:member_count], optimizer_result.x[member_count:])


def fit_bias(task: Task, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the bias that gives `logits` about the mean probabilities of `targets`."""
    return fit_stacking_model(
        task,
        np.zeros((1, *logits.shape)),
        targets,
        prior_weights=np.zeros(1),
        l2_strength=0,
        bias_l2_strength=0.1,
        offset=logits,
    ).bias
