"""The public training API: `fit` and `Run`.

Their dependencies are imported on use, so that opening a run never imports torch.
"""

import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from runtime import InputError, atomic
from runtime.atomic import PathLike

from .config import Config
from .runs.directory import RUNS_DIRECTORY, RunDirectory


@dataclass(frozen=True, init=False)
class Run:
    """A finished training run.

    `Run(path)` opens a run directory, and raises InputError if the run is missing or unfinished.
    """

    path: Path

    def __init__(self, path: PathLike) -> None:
        object.__setattr__(self, "path", RunDirectory.open_finished(path).path)

    @classmethod
    def latest(cls) -> "Run":
        """Return the run that finished last, of those trained from the working directory."""
        return cls(RunDirectory.find_latest().path)

    @property
    def request(self) -> dict[str, Any]:
        """The content of run.json: input paths, explicit settings, versions and hardware."""
        return RunDirectory(self.path).read_request().to_dict()

    @property
    def metrics(self) -> dict[str, Any]:
        """`val_accuracy`, `test_accuracy`, `new_node_accuracy`, and the detailed metrics.

        A regression has `val_r2`, `val_mae` and so on instead.
        """
        return RunDirectory(self.path).read_metrics()

    @property
    def history(self) -> list[dict[str, float]]:
        """The training history: one record for each validation."""
        return RunDirectory(self.path).read_history()

    def export(
        self,
        path: PathLike | None = None,
        *,
        format: Literal["safetensors", "onnx"] | None = None,
        links: bool = False,
        threshold: float | None = None,
        precision: float | None = None,
        positive: str | int | float | bool | None = None,
    ) -> Path:
        """Write the model file, after verifying that it reproduces the trained model's outputs.

        Args:
            path: The output file. By default, model.safetensors or model.onnx.
            format: By default it is inferred from the suffix of `path`.
            links: Also store a vector for each node and entity, keyed by its id.
            threshold: For two classes, predict `positive` from this probability, instead of using
                the stored decision rule.
            precision: For two classes, choose the threshold that reaches this precision.
            positive: The class that `threshold` and `precision` refer to. By default, the rarer.

        Returns:
            The path of the written file.

        Raises:
            CmlpError: The arguments do not apply to this model, or verification fails.
        """
        from .export.model_export import export_model
        from .metrics.threshold_override import ThresholdOverride

        override = ThresholdOverride(threshold=threshold, precision=precision, positive=positive)
        output_path = atomic.to_local_path(path or f"model.{format or 'safetensors'}")
        export_model(RunDirectory(self.path), output_path, format, override, links)
        return output_path

    def report(self, path: PathLike | None = None) -> Path:
        """Write a self-contained HTML report, by default in the run directory. Return its path."""
        from .report.page import write_report

        output_path = atomic.to_local_path(path or self.path / "report.html")
        return write_report(RunDirectory(self.path), output_path)


def fit(
    data: Any,
    *,
    config: Config | PathLike | None = None,
    out: PathLike | None = None,
    device: str = "auto",
    resume: bool = False,
    data_dir: PathLike | None = None,
    teacher: Any = None,
    **settings: Any,
) -> Run:
    """Train a classifier or, with `task="regression"`, a regressor. Return the finished run.

    Args:
        data: A DGLGraph with ndata "feat" and "label" (optionally "train_mask", "val_mask",
            "test_mask" and edata "weight"), a PyG `Data` or `Dataset`, a list of graphs, `Tables`,
            a dataset name, or a path. It is not modified.
        config: A `Config`, or the path of a TOML file of settings.
        out: The run directory; by default a new one under runs/. It is no more readable than the
            input files, and private to this user if any data comes from memory.
        device: "auto", "cpu", or a CUDA device such as "cuda:0".
        resume: Continue an interrupted run that has the same data and settings.
        data_dir: The directory that named datasets are downloaded to.
        teacher: Your own model's probabilities or logits, shape (node_count, class_count), or a
            file that contains them. For a regression, its predicted numbers.
        **settings: Fields of `Config`, such as `hops=3`. They override `config`.

    Raises:
        InputError: The data, a setting or the run directory is invalid.
        DeviceError: `device` is not available.

    >>> fit("demo", hops=3).export("demo.safetensors")
    """
    from .data import sources
    from .data.tables.spec import Tables
    from .export.header_size import check_header_size
    from .recipes.pipeline import run_training
    from .support.access import restrict_to_sources
    from .training.distributed import resolve_training_device

    table_parameters = settings.keys() & {field.name for field in fields(Tables)}
    if table_parameters := table_parameters - {field.name for field in fields(Config)}:
        parameter = min(table_parameters)
        raise InputError(
            f"{parameter} is a parameter of Tables, not of fit: pass Tables(..., {parameter}=...)",
            parameter=parameter,
        )
    run_config = Config.from_overrides(config, settings)
    data_config = run_config
    output_directory = None if out is None else atomic.to_local_path(out)
    if resume and output_directory and (stored_run := RunDirectory(output_directory)).is_started:
        stored_settings = stored_run.read_request().settings
        run_config = run_config.apply_defaults({"split_by": stored_settings.get("split_by")})
        # An earlier release may have started the run on labels that now need a task.
        data_config = run_config.apply_defaults(
            {"task": stored_settings.get("task", "classification")}
        )
    training_device = resolve_training_device(str(device))
    dataset = sources.load_dataset(data, data_config, data_dir)
    check_header_size(dataset)
    input_paths = sources.list_input_paths(data, data_dir)
    public_paths = list(input_paths) if sources.resolve_dataset_name(data) else []
    if teacher is not None:
        from .data.external_logits import load_external_logits

        dataset = replace(dataset, external_logits=load_external_logits(teacher, dataset))
        input_paths += [Path(teacher)] if isinstance(teacher, str | Path) else []
    private_paths = [path for path in input_paths if path not in public_paths]
    if config and not isinstance(config, Config):
        input_paths.append(Path(config))
    with (
        atomic.restrict_access(atomic.OWNER_ONLY if _is_in_memory(data) else atomic.UNRESTRICTED),
        restrict_to_sources(output_directory or RUNS_DIRECTORY / "new", private_paths),
    ):
        run_directory = run_training(
            dataset,
            run_config,
            device=training_device,
            output_directory=output_directory,
            resume=resume,
            input_paths=input_paths,
        )
    return Run(run_directory.path)


def _is_in_memory(data: Any) -> bool:
    """Return whether any input in `data` is an object, and so has no file permissions."""
    from .data.tables.spec import Tables

    inputs = data.get_all_tables() if isinstance(data, Tables) else [data]
    return not all(isinstance(source, str | os.PathLike) for source in inputs)
