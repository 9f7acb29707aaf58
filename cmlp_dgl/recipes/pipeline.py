"""Run one training end to end: lock a run directory, execute the recipe, write the results."""

import logging
import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import dgl
import torch

from cmlp_dgl.config import Config
from cmlp_dgl.contrastive.kernels import configure_torch_for_training
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.links import fitting
from cmlp_dgl.metrics import formatting
from cmlp_dgl.runs import checkpoint
from cmlp_dgl.runs.directory import EVALUATED_MODEL_FILE, RunDirectory
from cmlp_dgl.runs.locking import lock_run_directory
from cmlp_dgl.runs.request import RunRequest
from cmlp_dgl.support.progress import create_progress_bar
from cmlp_dgl.support.version import VERSION
from cmlp_dgl.training import loop
from cmlp_dgl.training.distributed import WorkerGroup, join_process_group
from cmlp_dgl.training.student import Student
from runtime.errors import Argument, DeviceError

from . import linking, results
from .assembly import assemble_models
from .base import Recipe
from .plan import TrainingPlan
from .refit import refit_models

log = logging.getLogger(__name__)

_MIN_MULTITHREADED_NODE_COUNT = 5000  # smaller datasets train on one thread
_MIN_CHECKPOINT_INTERVAL_SECONDS = 1.0
# The interval is at least this multiple of the last save's duration, so saving costs at most 5%.
_CHECKPOINT_INTERVAL_FACTOR = 20


@contextmanager
def _convert_out_of_memory_error() -> Iterator[None]:
    """Re-raise `torch.OutOfMemoryError` as a `DeviceError` with advice."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DeviceError(
            "the GPU is out of memory: lower ",
            Argument("batch_size"),
            " or ",
            Argument("width"),
            ", or use ",
            Argument("device", "cpu"),
        ) from error


def run_training(
    dataset: Dataset,
    config: Config,
    *,
    device: torch.device,
    output_directory: Path | None = None,
    resume: bool = False,
    input_paths: list[Path] | None = None,
) -> RunDirectory:
    """Train a model on `dataset`, and return its finished run directory.

    Args:
        dataset: The data and its split.
        config: The settings.
        device: The training device.
        output_directory: The run directory. None chooses one under runs/.
        resume: Continue an interrupted run from its checkpoints.
        input_paths: The dataset's files, which run.json records.

    Raises:
        InputError: A setting is invalid for this data, memory is insufficient, or the run directory
            cannot be used.
        DeviceError: The GPU ran out of memory.
    """
    start_time = time.perf_counter()
    is_small = len(dataset.labels) < _MIN_MULTITHREADED_NODE_COUNT
    with (
        _convert_out_of_memory_error(),
        join_process_group(device) as workers,
        configure_torch_for_training(device, single_threaded=is_small),
        ExitStack() as stack,
    ):
        plan = TrainingPlan(dataset, config, device)
        request = _build_request(dataset, config, input_paths or [], workers, device)
        run_directory = workers.run_on_leader(
            lambda: stack.enter_context(lock_run_directory(output_directory, request, resume))
        )
        if workers.run_on_leader(lambda: run_directory.is_finished):
            log.info("The run in %s has already finished", run_directory.path)
        else:
            _log_dataset_summary(plan)
            if config.links:
                workers.run_on_leader(lambda: fitting.check_memory(plan.training_data))
            is_resumed = workers.run_on_leader((run_directory / checkpoint.TRAINING_FILE).exists)
            recipe = plan.create_recipe(run_directory, workers)
            student = recipe.create_final_student(run_directory, workers)
            state = _train_student(student, run_directory, workers, is_resumed)
            workers.run_on_leader(
                lambda: _finish_run(run_directory, plan.dataset, recipe, student, state, start_time)
            )
        workers.run_on_leader(lambda: checkpoint.delete_checkpoints(run_directory))
        return run_directory


def _finish_run(
    run_directory: RunDirectory,
    dataset: Dataset,
    recipe: Recipe,
    student: Student,
    state: loop.TrainingState,
    start_time: float,
) -> None:
    """Fit the links, assemble and evaluate the models, refit them on all rows, and write them."""
    training_data = recipe.training_data
    result = recipe.finalize_student(student, state)
    has_links = linking.should_fit_links(recipe, dataset)
    fitted_links = linking.fit_links(recipe, result) if has_links else None
    assembled = assemble_models(dataset, training_data, result, fitted_links, has_links=has_links)
    models = assembled.widen_intervals(dataset, training_data, result)
    metrics, new_node_probabilities = results.evaluate_models(
        run_directory, dataset, training_data, result, models
    )
    should_refit = recipe.config.refit
    if should_refit or (should_refit is None and dataset.split.holdout_fraction):
        evaluated = models
        models = refit_models(
            dataset, training_data, result, assembled, metrics["scores"], new_node_probabilities
        ).widen_intervals(dataset, training_data, result)
        if models.network is not evaluated.network:
            evaluated.base_model.save(run_directory / EVALUATED_MODEL_FILE)
    else:
        models = models.add_row_filters(dataset, dataset, training_data)
    metrics["seconds"] = time.perf_counter() - start_time
    results.write_results(run_directory, dataset, recipe, student, state, models, metrics)


def _log_dataset_summary(plan: TrainingPlan) -> None:
    """Log the dataset's sizes, and warn about its split, untrained classes or missing edges."""
    dataset = plan.dataset
    training_data = plan.training_data
    graph = training_data.graph
    output_name = "bins of the label" if plan.config.is_regression else "classes"
    log.info(
        f"{dataset.name}: {graph.node_count:,} nodes in the graph and "
        f"{dataset.split.new_node_mask.sum():,} held out, "
        f"{training_data.raw_features.shape[1]:,} features, "
        f"{len(training_data.class_indices)} {output_name}, "
        f"{len(training_data.train_nodes):,} training labels. Training on {training_data.device}."
    )
    if plan.config.is_graph_disabled:
        log.info("With %s, training uses no edges.", Argument("teachers", "none"))
    elif graph.edge_count:
        log.info(
            f"{graph.edge_count:,} undirected edges remain after removing duplicates, self-loops "
            "and held-out nodes."
        )
    elif not (dataset.entities or dataset.history):
        log.warning("The graph has no edges, so the MLP trains on features alone")
    if dataset.external_logits is not None and not dataset.split.is_predefined:
        log.warning(
            "The data has no predefined split, so cmlp generated one. If the model behind %s "
            "trained on other nodes, it has seen test labels and the scores will be too high: "
            "include its split in the data",
            Argument("teacher"),
        )
    if untrained_classes := dataset.get_untrained_classes():
        log.warning(
            "No training node has the class %s, so the model can never predict it",
            " or ".join(map(repr, untrained_classes)),
        )
    for entities in dataset.entities:
        log.info(
            f"{entities.name}: {entities.entity_count:,} distinct values, "
            f"{entities.edges.shape[1]:,} links"
        )


def _build_request(
    dataset: Dataset,
    config: Config,
    input_paths: list[Path],
    workers: WorkerGroup,
    device: torch.device,
) -> RunRequest:
    """Return the record of this run's inputs, which a resumed run must match."""
    libraries = {name: version(name) for name in ("numpy", "scipy", "torch")}
    libraries["dgl"] = dgl.__version__  # the bundled DGL has no distribution metadata
    thread_count = torch.get_num_threads()
    return RunRequest(
        dataset_name=dataset.name,
        input_paths=[str(path.absolute()) for path in input_paths],
        fingerprint=workers.run_on_leader(dataset.compute_fingerprint),
        settings=config.get_explicit_settings(),
        versions={"cmlp": VERSION, "python": platform.python_version(), **libraries},
        hardware={"device": str(device), "threads": thread_count, "workers": workers.world_size},
    )


def _train_student(
    student: Student, run_directory: RunDirectory, workers: WorkerGroup, is_resumed: bool
) -> loop.TrainingState:
    """Train `student` with periodic checkpoints, and return its final state.

    An existing checkpoint is loaded first. It comes from an interrupted run if `is_resumed`, and
    otherwise from the trial that selected this student.
    """
    state = loop.TrainingState.from_model(student.model, student.schedule)
    if saved_state := workers.run_on_leader(
        lambda: checkpoint.load_checkpoint(run_directory, checkpoint.TRAINING_FILE)
    ):
        state.load_checkpoint(saved_state)
    if is_resumed:
        log.info("Resuming %s after epoch %d", run_directory.path, state.epoch)
    del saved_state
    records = loop.train_incrementally(
        student.model, student.objective, student.schedule, state, workers
    )
    metric_name = student.objective.training_data.task.metric_name
    next_save_time = 0.0
    with create_progress_bar(
        "training", student.schedule.epochs, unit="epoch", initial_count=state.epoch
    ) as progress:
        for record in records:
            metric = formatting.METRICS[metric_name]
            value = metric.format_value(record[f"val_{metric_name}"])
            progress.set_postfix_str(f"validation {metric.name} {value}", False)
            progress.update(state.epoch - progress.n)
            if workers.is_leader and (now := time.perf_counter()) >= next_save_time:
                checkpoint.save_checkpoint(
                    run_directory, checkpoint.TRAINING_FILE, state.to_checkpoint()
                )
                save_seconds = time.perf_counter() - now
                next_save_time = now + max(
                    _MIN_CHECKPOINT_INTERVAL_SECONDS, _CHECKPOINT_INTERVAL_FACTOR * save_seconds
                )
    return state
