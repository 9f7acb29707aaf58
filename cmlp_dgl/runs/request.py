"""The content of run.json: the data, settings and environment that a run was started with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .migrations import RUN_FORMAT


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """The inputs of a training run.

    Attributes:
        format_version: The version of the run directory's format.
        dataset_name: The dataset's name or path.
        input_paths: Absolute paths of the input files, which no output may overwrite.
        fingerprint: The result of `Dataset.compute_fingerprint`.
        settings: The fields of `Config` that are set, before any is derived from the data.
        versions: The versions of cmlp, Python and the libraries.
        hardware: The device, and the thread and worker counts.
    """

    format_version: int = RUN_FORMAT.version
    dataset_name: str
    input_paths: list[str] = field(default_factory=list)
    fingerprint: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of run.json. Its keys and their order are part of the run format."""
        return {
            "format": self.format_version,
            "dataset": self.dataset_name,
            "inputs": self.input_paths,
            "data": self.fingerprint,
            "settings": self.settings,
            "versions": self.versions,
            "hardware": self.hardware,
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "RunRequest":
        """Invert `to_dict`. Raise ValueError if "dataset" is missing or a key is unknown."""
        if "dataset" not in content:
            raise ValueError("the key 'dataset' is missing")
        request = cls(
            format_version=content.get("format", RUN_FORMAT.version),
            dataset_name=content["dataset"],
            input_paths=content.get("inputs", []),
            fingerprint=content.get("data", {}),
            settings=content.get("settings", {}),
            versions=content.get("versions", {}),
            hardware=content.get("hardware", {}),
        )
        if unknown_keys := content.keys() - request.to_dict().keys():
            raise ValueError(f"the key {min(unknown_keys)!r} is unknown")
        return request

    def list_differences(self, stored_request: "RunRequest") -> list[str]:
        """Return a message for each change of settings or data that prevents resuming a run."""
        stored_settings = stored_request.settings
        stored_fingerprint = stored_request.fingerprint
        setting_changes = [
            f"{name} was {stored_settings.get(name, 'unset')} and is now "
            f"{self.settings.get(name, 'unset')}"
            for name in sorted(stored_settings | self.settings)
            if stored_settings.get(name) != self.settings.get(name)
        ]
        changed_components = [
            component
            for component, digest in stored_fingerprint.items()
            if self.fingerprint.get(component) != digest
        ]
        if "teacher" in self.fingerprint and "teacher" not in stored_fingerprint:
            changed_components.append("teacher")
        return setting_changes + [f"the data's {name} changed" for name in changed_components]
