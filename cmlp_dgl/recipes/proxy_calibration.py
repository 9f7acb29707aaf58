"""Calibrate for new nodes when the split holds out none (`holdout=0`).

A student that trains on every node of the graph is more accurate on those nodes than on new ones,
so its validation nodes cannot calibrate it. The calibration nodes are therefore excluded from one
student's training. On a small graph that is a proxy student, which is then discarded. On a large
graph a second student is too slow, so the final student excludes some validation nodes instead.
"""

import numpy as np

from cmlp_dgl.metrics import decision_rule
from cmlp_dgl.support.sampling import subsample_evenly
from cmlp_dgl.training import stacking, validation
from cmlp_dgl.training.loop import train_model
from cmlp_dgl.training.student import Student
from cmlp_dgl.training.task import LOGIT_SCALE_BOUNDS, Task

from .base import Recipe, TrainingResult

# The accuracy on this many nodes has a standard error of at most 1.3 percentage points.
_MAX_CALIBRATION_NODE_COUNT = 1500
_L2_STRENGTH = 1.0  # on (scale - 1) and the bias, against the cross-entropy summed over nodes


def _select_calibration_nodes(recipe: Recipe) -> np.ndarray:
    """Return a sample of the validation nodes in the graph."""
    return subsample_evenly(recipe.training_data.val_nodes, _MAX_CALIBRATION_NODE_COUNT)


def select_final_student_nodes(recipe: Recipe) -> np.ndarray:
    """Return the indices of the graph's nodes that the final student trains on."""
    if not recipe.profile.is_large or len(recipe.training_data.new_val_nodes):
        return recipe.training_data.graph_nodes
    return np.delete(recipe.training_data.graph_nodes, _select_calibration_nodes(recipe))


def _fit_scale_and_bias(
    task: Task, logits: np.ndarray, targets: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the scale and the bias that calibrate `logits`, shape (node_count, class_count).

    With three or more exclusive classes the bias is 0, so that the predicted class is unchanged.
    """
    model = stacking.StackingModel(np.ones(1), np.zeros(logits.shape[1]))
    if task.is_multilabel or logits.shape[1] == 2:
        model = stacking.fit_stacking_model(
            task,
            logits[None],
            targets,
            prior_weights=model.weights,
            l2_strength=_L2_STRENGTH,
            bias_l2_strength=_L2_STRENGTH,
            min_weight=LOGIT_SCALE_BOUNDS[0],
        )
    # A memorizing student's logits have heavy tails. The scale that minimizes their cross-entropy
    # leaves it up to 14 points underconfident.
    factor = task.match_confidence(model.combine_logits(logits[None]), targets)
    return factor * float(model.weights[0]), factor * model.bias


def calibrate_for_new_nodes(recipe: Recipe, student: Student) -> TrainingResult:
    """Calibrate the trained `student` for nodes that are not in the graph.

    The decision rule is fitted in the graph, and the calibration changes no prediction.

    Args:
        recipe: Creates the proxy.
        student: The final student, trained on `select_final_student_nodes`.

    Returns:
        The result. Without teachers, its `graph_logits` are the student's, calibrated in the graph.
    """
    training_data = recipe.training_data
    nodes = _select_calibration_nodes(recipe)
    proxy = student
    if not recipe.profile.is_large:
        proxy = recipe.create_student(
            student.settings, nodes=np.delete(training_data.graph_nodes, nodes)
        )
        train_model(proxy.model, proxy.objective, proxy.schedule)
    logits = proxy.network.compute_logits(proxy.features, nodes).cpu().numpy()
    val_nodes = training_data.val_nodes
    val_logits = student.network.compute_logits(student.features, val_nodes)
    graph_temperature = validation.fit_temperature(val_logits, training_data, val_nodes)
    graph_logits = recipe.teacher_logits
    if graph_logits is None:
        graph_logits = student.network.compute_logits(student.features, training_data.graph_nodes)
        graph_logits /= graph_temperature
    if recipe.config.is_regression:  # only its intervals are calibrated for new nodes
        return TrainingResult(
            network=student.network.scale_logits(1 / graph_temperature),
            temperature=graph_temperature,
            graph_logits=graph_logits,
            validation_nodes=nodes,
            validation_logits=logits / graph_temperature,
        )

    scale, bias = _fit_scale_and_bias(
        training_data.task, logits, training_data.get_one_hot_labels(nodes)
    )
    val_probabilities = training_data.task.compute_probabilities(
        val_logits.double() / graph_temperature
    )
    head = decision_rule.fit_head(
        val_probabilities.cpu().numpy(),
        training_data.get_labels(val_nodes),
        training_data.class_prior,
    )
    return TrainingResult(
        network=student.network.scale_logits(scale, bias),
        temperature=1 / scale,
        graph_logits=graph_logits,
        validation_nodes=nodes,
        validation_logits=scale * logits + bias,
        head=head.adjust_to_logits(scale * graph_temperature, bias),
    )
