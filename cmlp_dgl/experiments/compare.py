"""Train cmlp and the baselines on the same splits and seeds, and summarize their metrics."""

import logging
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from cmlp_dgl.config import Config
from cmlp_dgl.contrastive.kernels import configure_torch_for_training
from cmlp_dgl.data.dataset import Dataset
from cmlp_dgl.data.splits import TEST
from cmlp_dgl.data.target import TargetSpec
from cmlp_dgl.inference.split_metrics import MetricsBySplit
from cmlp_dgl.metrics.formatting import METRICS
from cmlp_dgl.recipes.pipeline import run_training
from cmlp_dgl.runs.directory import WEIGHTS_FILE
from cmlp_dgl.support.sampling import subsample_evenly
from cmlp_dgl.training.distributed import resolve_training_device
from runtime import InputError, Predictor, atomic
from runtime.errors import Argument

from .baselines.base import TrainedBaseline
from .baselines.context import BaselineContext
from .baselines.registry import BASELINES
from .baselines.scoring import score_baseline

log = logging.getLogger(__name__)

_RECIPES = ("paper", "default")
METHODS = (*BASELINES, *_RECIPES)
DEFAULT_METHODS = (*(name for name in BASELINES if BASELINES[name].is_default), *_RECIPES)
# The settings that also apply to the recipe that `config` does not name.
_SHARED_SETTINGS = (
    "seed",
    "holdout",
    "train_share",
    "val_share",
    "preset",
    "split_by",
    "task",
    "loss",
)
# The delay before measuring latency, in which the training threads stop spinning.
_SPIN_DOWN_SECONDS = 0.2
_LATENCY_SAMPLE_SIZE = 10  # nodes, at most, over which single-node latency is averaged


class _MethodResult(NamedTuple):
    """The result of one method with one seed."""

    metrics_by_split: MetricsBySplit
    timings: dict[str, float]  # "train_seconds", and the keys of `_measure_latencies` if measured


def _measure_latencies(
    predict_all: Callable[[], Any], predict_node: Callable[[int], Any], node_count: int
) -> dict[str, float]:
    """Return the seconds to predict one node and all nodes, each the minimum of several repeats."""
    time.sleep(_SPIN_DOWN_SECONDS)
    nodes = subsample_evenly(range(node_count), _LATENCY_SAMPLE_SIZE)
    durations = timeit.repeat(lambda: [predict_node(node) for node in nodes], number=1, repeat=3)
    return {
        "one_node_seconds": min(durations) / len(nodes),
        "all_nodes_seconds": min(timeit.repeat(predict_all, number=1, repeat=5)),
    }


def _evaluate_recipe(
    dataset: Dataset, config: Config, recipe: Any, device: str, measure_latency: bool
) -> _MethodResult:
    """Train cmlp with `recipe` in a temporary directory, and return its metrics and timings."""
    if recipe != config.recipe:  # one recipe's hyperparameters would not suit the other
        config = Config(recipe=recipe, **{name: getattr(config, name) for name in _SHARED_SETTINGS})
    with atomic.create_scratch_directory(Path(tempfile.gettempdir())) as scratch_directory:
        run_directory = run_training(
            dataset,
            replace(config, refit=False),  # the metrics precede the refit
            device=resolve_training_device(device),
            output_directory=scratch_directory / "run",
        )
        predictor = Predictor(
            run_directory / WEIGHTS_FILE,
            "cpu",
            backend="auto" if measure_latency else "numpy",
            text_model=False,
        )
        metrics = run_directory.read_metrics()
    timings = {"train_seconds": metrics["seconds"]}
    if measure_latency:
        x = dataset.features
        # Slicing is cached to keep it out of the timing: a service receives its row ready-made.
        get_row = cache(lambda node: x[node : node + 1])
        timings |= _measure_latencies(
            lambda: predictor.predict(x), lambda node: predictor.predict(get_row(node)), x.shape[0]
        )
    split_names = ("test", "new_node", "linked_node", "predictions")
    return _MethodResult({name: metrics["scores"][name] for name in split_names}, timings)


class _BaselineEvaluator:
    """Trains and scores the baselines for one seed.

    `hyperparameters_by_method` is shared between seeds. A method that is not yet in it runs a grid
    search on the validation nodes and adds the best setting, which later seeds reuse.
    """

    def __init__(
        self, dataset: Dataset, seed: int, hyperparameters_by_method: dict[str, Any]
    ) -> None:
        self._dataset = dataset
        self._seed = seed
        self._hyperparameters_by_method = hyperparameters_by_method
        self._model_cache: dict[str, tuple[TrainedBaseline, float]] = {}

    @cached_property
    def _context(self) -> BaselineContext:
        return BaselineContext(self._dataset, self._seed)

    def check_validation_nodes(self, methods: Iterable[str]) -> None:
        """Raise `InputError` now if a method would later find too few validation nodes."""
        for method in methods:
            if method in BASELINES and BASELINES[method].trains_on_validation_labels:
                self._context.split_validation_nodes(method)

    def _train(self, method: str) -> tuple[TrainedBaseline, float]:
        """Return the best model and its training seconds, which include those of its teachers."""
        if method in self._model_cache:
            return self._model_cache[method]
        context = self._context
        baseline = BASELINES[method]
        teacher_results = [self._train(name) for name in baseline.teachers]
        teachers = [teacher for teacher, _ in teacher_results]
        teacher_seconds = sum(seconds for _, seconds in teacher_results)
        grid = (context.is_large and baseline.large_graph_grid) or baseline.grid
        if method in self._hyperparameters_by_method:
            grid = [self._hyperparameters_by_method[method]]
        trials = []
        with configure_torch_for_training(context.training_data.device):
            for hyperparameters in grid:
                start_time = time.perf_counter()
                model = baseline.train(context, hyperparameters, *teachers)
                trials.append((model, hyperparameters, time.perf_counter() - start_time))
        model, hyperparameters, seconds = max(trials, key=lambda trial: trial[0].validation_score)
        self._hyperparameters_by_method[method] = hyperparameters
        self._model_cache[method] = (model, teacher_seconds + seconds)
        return self._model_cache[method]

    def evaluate(self, method: str, measure_latency: bool) -> _MethodResult:
        """Train `method` and score it on the test nodes."""
        model, train_seconds = self._train(method)
        metrics_by_split = score_baseline(model, self._dataset, self._context.training_data)
        timings = {"train_seconds": train_seconds}
        if measure_latency:
            timings |= _measure_latencies(
                lambda: model.compute_logits(True), model.predict_node, len(self._dataset.labels)
            )
        return _MethodResult(metrics_by_split, timings)


def compare_methods(
    load_dataset: Callable[[Config], Dataset],
    config: Config,
    *,
    seed_count: int = 3,
    methods: Sequence[str] | None = None,
    device: str = "auto",
    measure_latency: bool = True,
    hyperparameters: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Train each method with each seed, and summarize the test metrics and timings.

    Args:
        load_dataset: Reads and splits the data. It is called once per seed.
        config: The settings of the split and of cmlp. Seeds count up from `config.seed`.
        seed_count: The number of seeds.
        methods: Names from `METHODS`. By default those of `DEFAULT_METHODS` that suit the target.
        device: The device on which cmlp trains. Baselines always train on the CPU.
        measure_latency: Whether to time prediction too.
        hyperparameters: By baseline name, a setting that replaces the search of its grid.

    Returns:
        "methods" has one row per method, with each metric's mean over seeds, and its standard
        deviation under the suffix "_sd". "parts" has, for each test split, its node counts with the
        first seed, and each primary metric's mean for a constant prediction.

    Raises:
        InputError: A method is unknown, cannot learn the kind of target, or needs more validation
            nodes; a setting is invalid; or there is no test node.
    """
    methods = _parse_method_names(methods or ())
    results_by_method: dict[str, list[_MethodResult]] = {}
    hyperparameters_by_method = dict(hyperparameters or {})
    for seed in range(config.seed, config.seed + seed_count):
        seeded_config = replace(config, seed=seed)
        dataset = load_dataset(seeded_config)
        if TEST not in dataset.split.assignments:
            raise InputError(
                f"{dataset.name} has no test node, on which to compare the methods: add some to "
                "the split",
                parameter="split",
            )
        if not results_by_method:
            results_by_method = {method: [] for method in _select_methods(methods, dataset.target)}
        evaluator = _BaselineEvaluator(dataset, seed, hyperparameters_by_method)
        evaluator.check_validation_nodes(results_by_method)
        # The configured recipe trains first, so that an invalid setting fails before any baseline.
        for method in sorted(results_by_method, key=lambda name: name != config.recipe):
            log.info("Training %s with seed %d", method, seed)
            if method in _RECIPES:
                result = _evaluate_recipe(dataset, seeded_config, method, device, measure_latency)
            else:
                result = evaluator.evaluate(method, measure_latency)
            results_by_method[method].append(result)
    first_method_results = next(iter(results_by_method.values()))
    return {
        "methods": [
            _summarize_seeds(method, results) for method, results in results_by_method.items()
        ],
        "parts": {
            split_name: _describe_split(split_name, first_method_results)
            for split_name in ("new_node", "test")
            if first_method_results[0].metrics_by_split[split_name]
        },
    }


def _parse_method_names(names: Iterable[str]) -> list[str]:
    """Return `names` in lower case. Raise InputError if one is not in `METHODS`."""
    methods = [name.strip().lower() for name in names]
    if unknown_methods := set(methods) - set(METHODS):
        raise InputError(
            f"unknown method {min(unknown_methods)!r} in ",
            Argument("methods"),
            f": choose from {', '.join(METHODS)}",
            parameter="methods",
            value=min(unknown_methods),
        )
    return methods


def _select_methods(methods: Sequence[str], target: TargetSpec) -> list[str]:
    """Return `methods` or the defaults. Raise InputError if one cannot learn `target`."""
    supported = [name for name in BASELINES if target.head_kind in BASELINES[name].head_kinds]
    supported += _RECIPES
    if unsupported := [method for method in methods if method not in supported]:
        remaining = [method for method in methods if method in supported]
        raise InputError(
            f"{', '.join(unsupported)} cannot learn a {target.name} target: use ",
            Argument("methods", ",".join(remaining or supported)),
            parameter="methods",
            value=methods,
        )
    return [*methods] or [method for method in DEFAULT_METHODS if method in supported]


def _describe_split(split_name: str, results: list[_MethodResult]) -> dict[str, Any]:
    """Return an item of "parts", from any one method's result for each seed."""
    metrics_by_seed = [*filter(None, (result.metrics_by_split[split_name] for result in results))]
    first = metrics_by_seed[0]
    summaries = [summary for metrics in metrics_by_seed for summary in metrics["leading"]]
    baselines = {
        name: fmean(summary["baseline"] for summary in summaries if summary["metric"] == name)
        for name in (summary["metric"] for summary in first["leading"])
    }
    counts = {key: first[key] for key in ("nodes", "positive", "positives") if key in first}
    return counts | {"baselines": baselines}


def _flatten_result(result: _MethodResult) -> dict[str, Any]:
    """Return the timings and metrics under keys like "test_accuracy" and "test_accuracy_low"."""
    row: dict[str, Any] = dict(result.timings)
    for split_name, metrics in result.metrics_by_split.items():
        for metric_name in (*METRICS, "overconfidence"):
            row[f"{split_name}_{metric_name}"] = metrics and metrics.get(metric_name)
        for primary_metric in metrics["leading"] if metrics else ():
            key = f"{split_name}_{primary_metric['metric']}"
            low, high = primary_metric["interval"]
            row |= {f"{key}_low": low, f"{key}_high": high}
    return row


def _summarize_seeds(method: str, results: list[_MethodResult]) -> dict[str, Any]:
    """Return each value's mean and standard deviation over `results`, ignoring missing values."""
    rows = [_flatten_result(result) for result in results]
    baseline = BASELINES.get(method)
    summary: dict[str, Any] = {
        "method": method,
        "needs_graph": bool(baseline and baseline.needs_graph),
        "trains_on_validation_labels": bool(baseline and baseline.trains_on_validation_labels),
    }
    for key in rows[0]:
        values = [row[key] for row in rows if row.get(key) is not None]
        summary[key] = float(np.mean(values)) if values else None
        summary[f"{key}_sd"] = float(np.std(values)) if values else None
    return summary
