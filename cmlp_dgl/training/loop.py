"""The training loop: Adam with a learning-rate schedule, validation and early stopping."""

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import dgl
import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from runtime.errors import Argument, CmlpError
from runtime.modelfile.container import FileContent

from .distributed import SINGLE_PROCESS, WorkerGroup
from .gradients import GradientComputer, LossSource

# Values by name at one validation: "score" (higher is better), "epoch", the loss terms and others.
MetricRecord = dict[str, float]

_WARMUP_FRACTION = 0.03  # of all steps, without weight averaging
_ADAM_BETAS = (0.9, 0.99)  # runs are short, so the second moment decays faster than by default

# With weight averaging, the average covers about the last 1 / _AVERAGING_DIVISOR of the steps so
# far, and the warm-up has a fixed length.
_AVERAGING_DIVISOR = 5
_AVERAGING_WARMUP_STEP_COUNT = 10
# The best step may then be the 20th or the 2,000th, so the interval between validations grows: it
# is 1 / _VALIDATION_INTERVAL_DIVISOR of the epochs so far, and at least this many steps.
_VALIDATION_INTERVAL_DIVISOR = 6
_MIN_STEPS_BETWEEN_VALIDATIONS = 8


class DivergedError(CmlpError):
    """The loss or the weights are no longer finite."""


class Objective(LossSource, Protocol):
    """Computes the training losses and validation metrics of one model."""

    steps_per_epoch: int

    def validate(self) -> MetricRecord:
        """Return the validation metrics, with the one to maximize as "score"."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The hyperparameters of the training loop.

    Attributes:
        epochs: The maximum number of epochs.
        learning_rate: The peak learning rate.
        weight_decay: Adam's weight decay.
        seed: Seeds each epoch, together with its index.
        decoupled_weight_decay: Whether weight decay is AdamW's, instead of an L2 penalty.
        max_validation_count: The number of evenly spaced validations in a full run, at most.
            Ignored if both `average_weights` and `patience` are set.
        patience: Stop after this many validations without improvement, and keep the best weights.
            None trains for all `epochs`, and keeps the last weights.
        lr_decay_fraction: The final fraction of the steps, in which the learning rate decays to 0.
        average_weights: Validate and keep a running average of the weights, instead of decaying
            the learning rate.
        lasso: The strength of a group lasso on each input feature's row of first-layer weights.
    """

    epochs: int
    learning_rate: float
    weight_decay: float
    seed: int
    decoupled_weight_decay: bool = False
    max_validation_count: int = 25
    patience: int | None = 25
    lr_decay_fraction: float = 0.5
    average_weights: bool = False
    lasso: float = 0.0

    def get_next_validation_epoch(self, epoch: int, steps_per_epoch: int) -> int:
        """Return how many epochs are complete at the validation after the one at `epoch`."""
        interval = math.ceil(self.epochs / self.max_validation_count)
        if self.average_weights and self.patience:
            min_interval = count_epochs(_MIN_STEPS_BETWEEN_VALIDATIONS, steps_per_epoch)
            interval = max(epoch // _VALIDATION_INTERVAL_DIVISOR, min_interval)
        return min(epoch + interval, self.epochs)

    def compute_learning_rate(self, step: int, step_count: int) -> float:
        """Return the learning rate at the zero-based `step` of `step_count`.

        It warms up linearly, stays constant and, unless `average_weights`, decays linearly.
        """
        if self.average_weights:
            return self.learning_rate * min(1, (step + 1) / _AVERAGING_WARMUP_STEP_COUNT)
        warmup_factor = (step + 1) / (_WARMUP_FRACTION * step_count)
        decay_factor = (1 - step / step_count) / self.lr_decay_fraction
        return self.learning_rate * min(1, warmup_factor, decay_factor)


def count_epochs(step_count: int, steps_per_epoch: int, min_epoch_count: int = 1) -> int:
    """Return the number of epochs that `step_count` steps take, and at least `min_epoch_count`."""
    return max(math.ceil(step_count / steps_per_epoch), min_epoch_count)


@dataclass
class TrainingState:
    """Everything that resuming a run needs. Each epoch is reseeded, so no random state is kept.

    The dictionaries are keyed like the model's `state_dict`.
    """

    weights: dict[str, Tensor]  # shares memory with the model
    best_weights: dict[str, Tensor]  # of the best validation or, without `patience`, the last
    first_moment: dict[str, Tensor]  # Adam's
    second_moment: dict[str, Tensor]
    averaged_weights: dict[str, Tensor]  # empty unless `Schedule.average_weights`
    history: list[MetricRecord] = field(default_factory=list)  # one record per validation

    @classmethod
    def from_model(cls, model: nn.Module, schedule: Schedule) -> "TrainingState":
        """Return the state of `model` before its first training step."""
        weights = model.state_dict()
        parameters = dict(model.named_parameters())
        return cls(
            weights=weights,
            best_weights=_clone_tensors(weights),
            first_moment={name: torch.zeros_like(value) for name, value in parameters.items()},
            second_moment={name: torch.zeros_like(value) for name, value in parameters.items()},
            averaged_weights=_clone_tensors(weights) if schedule.average_weights else {},
        )

    def _get_tensors_by_stored_key(self) -> dict[str, Tensor]:
        """Return every tensor under its checkpoint key, such as "best/output.bias"."""
        tensors_by_prefix = {
            "weights": self.weights,
            "best": self.best_weights,
            "first_moment": self.first_moment,
            "second_moment": self.second_moment,
            "average": self.averaged_weights,
        }
        return {
            f"{prefix}/{name}": tensor
            for prefix, tensors in tensors_by_prefix.items()
            for name, tensor in tensors.items()
        }

    def to_checkpoint(self) -> FileContent:
        """Return the state as a checkpoint's content, which may share memory with it."""
        tensors = self._get_tensors_by_stored_key()
        arrays = {key: tensor.cpu().numpy() for key, tensor in tensors.items()}
        return FileContent(arrays, {"history": self.history})

    def load_checkpoint(self, content: FileContent) -> None:
        """Overwrite the state, and so the model's weights, with a result of `to_checkpoint`."""
        for key, tensor in self._get_tensors_by_stored_key().items():
            tensor.copy_(torch.from_numpy(content.tensors[key]))
        self.history = content.description["history"]

    @property
    def epoch(self) -> int:
        """The number of epochs that were complete at the last validation."""
        return int(self.history[-1]["epoch"]) if self.history else 0

    @property
    def validations_since_best(self) -> int:
        """The number of validations after the one with the best score."""
        return self.history[::-1].index(get_best_record(self.history)) if self.history else 0

    def get_selected_epoch(self, schedule: Schedule) -> int:
        """Return the epoch of `best_weights`: the best with early stopping, otherwise the last."""
        return int(get_best_record(self.history)["epoch"]) if schedule.patience else self.epoch


def _clone_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def get_best_record(history: list[MetricRecord]) -> MetricRecord:
    """Return the record with the highest "score". A tie goes to the later record."""
    return max(reversed(history), key=lambda record: record["score"])


def seed_all(*keys: int) -> None:
    """Seed the global generators of torch and DGL with a hash of the non-negative `keys`."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0]) >> 1
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    dgl.seed(seed)


@torch.no_grad()
def _take_optimizer_step(
    state: TrainingState,
    gradients: list[Tensor],
    schedule: Schedule,
    step: int,
    step_count: int,
) -> None:
    """Update `state` by Adam, the group lasso and weight averaging, at the zero-based `step`.

    It calls torch's functional `adam`, because the imports that creating a `torch.optim.Optimizer`
    triggers take longer than training on Cora.
    """
    weights = [state.weights[name] for name in state.first_moment]
    learning_rate = schedule.compute_learning_rate(step, step_count)
    adam(
        params=weights,
        grads=gradients,
        exp_avgs=list(state.first_moment.values()),
        exp_avg_sqs=list(state.second_moment.values()),
        max_exp_avg_sqs=[],
        state_steps=[weight.new_full([], step) for weight in weights],
        fused=True,
        lr=learning_rate,
        weight_decay=schedule.weight_decay,
        decoupled_weight_decay=schedule.decoupled_weight_decay,
        beta1=_ADAM_BETAS[0],
        beta2=_ADAM_BETAS[1],
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )
    if schedule.lasso:
        # The proximal step of the group lasso (Yuan and Lin, 2006), for each feature's row:
        # row *= max(0, 1 - threshold / ||row||)
        threshold = schedule.lasso * learning_rate * weights[0].shape[1] ** 0.5
        row_norms = weights[0].norm(dim=1, keepdim=True).clamp_min(1e-12)
        weights[0].mul_((1 - threshold / row_norms).relu_())
    averaging_rate = _AVERAGING_DIVISOR / (step + _AVERAGING_DIVISOR)
    for name, averaged_weight in state.averaged_weights.items():
        averaged_weight.lerp_(state.weights[name], averaging_rate)


def train_incrementally(
    model: nn.Module,
    objective: Objective,
    schedule: Schedule,
    state: TrainingState,
    workers: WorkerGroup = SINGLE_PROCESS,
) -> Iterator[MetricRecord]:
    """Train `model` from `state`, which is updated in place, and yield after each validation.

    Once the iterator is exhausted, `model` holds `state.best_weights`.

    Yields:
        The validation metrics, with "epoch", and with "seconds" and the mean of each loss term
        since the previous validation.

    Raises:
        DivergedError: A loss term or a metric is not finite.
    """
    gradient_computer = GradientComputer(objective, list(model.parameters()))
    step_count = schedule.epochs * objective.steps_per_epoch
    patience = schedule.patience or math.inf
    while state.epoch < schedule.epochs and state.validations_since_best < patience:
        start_time = time.perf_counter()
        loss_terms_by_step = []
        end_epoch = schedule.get_next_validation_epoch(state.epoch, objective.steps_per_epoch)
        for epoch in range(state.epoch, end_epoch):
            seed_all(schedule.seed, epoch, workers.rank)
            model.train()
            rng = np.random.default_rng([schedule.seed, 1, epoch])
            batches = gradient_computer.iter_gradients(rng, epoch / schedule.epochs)
            first_step = epoch * objective.steps_per_epoch
            for step, (loss_terms, gradients) in enumerate(batches, first_step):
                workers.average_tensors(gradients)
                _take_optimizer_step(state, gradients, schedule, step, step_count)
                loss_terms_by_step.append(torch.stack(list(loss_terms.values())))

        mean_loss_terms = torch.stack(loss_terms_by_step).mean(0)
        workers.average_tensors([mean_loss_terms])
        record = dict(zip(loss_terms, mean_loss_terms.tolist(), strict=True))
        record |= {"epoch": end_epoch, "seconds": time.perf_counter() - start_time}
        latest_weights = _clone_tensors(state.weights)
        model.load_state_dict(state.averaged_weights or latest_weights)
        record |= workers.run_on_leader(objective.validate)
        _check_finite(record, schedule)
        state.history.append(record)
        if schedule.patience is None or not state.validations_since_best:
            state.best_weights = _clone_tensors(state.weights)
        model.load_state_dict(latest_weights)
        yield record
    model.load_state_dict(state.best_weights)


def _check_finite(record: MetricRecord, schedule: Schedule) -> None:
    """Raise `DivergedError` if a value of `record` is NaN or infinite."""
    if not all(map(math.isfinite, record.values())):
        raise DivergedError(
            f"training diverged by epoch {record['epoch']}: the loss is not finite. Lower ",
            Argument("learning_rate"),
            f" (now {schedule.learning_rate:g}) or the loss weights ",
            Argument("alpha"),
            ", ",
            Argument("beta"),
            " and ",
            Argument("gamma"),
            parameter="learning_rate",
            value=schedule.learning_rate,
        )


def train_partially(
    model: nn.Module, objective: Objective, schedule: Schedule, step_budget: float
) -> FileContent:
    """Train until another epoch would exceed `step_budget`, and load the best weights.

    Returns:
        A checkpoint from which the full schedule can resume. It is taken at a validation.
    """
    state = TrainingState.from_model(model, schedule)
    for _ in train_incrementally(model, objective, schedule, state):
        if (state.epoch + 1) * objective.steps_per_epoch > step_budget:
            break
    checkpoint = copy.deepcopy(state.to_checkpoint())
    model.load_state_dict(state.best_weights)
    return checkpoint


def train_model(model: nn.Module, objective: Objective, schedule: Schedule) -> list[MetricRecord]:
    """Run the full schedule, load the best weights, and return the record of each validation."""
    state = TrainingState.from_model(model, schedule)
    return list(train_incrementally(model, objective, schedule, state))
