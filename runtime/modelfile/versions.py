"""Version checks and migrations, shared by model files, run directories and checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import CmlpError


@dataclass(frozen=True)
class VersionedFormat[T]:
    """A stored format whose decoded content has the type `T`.

    Attributes:
        version: The version that this release writes.
        migrations: `migrations[n]` converts content of version n to version n + 1.
        error_class: What `check_version` raises.
    """

    version: int
    migrations: Mapping[int, Callable[[T], T]]
    error_class: type[CmlpError]

    def check_version(self, source_name: object, stored_version: Any) -> None:
        """Raise `error_class`, naming `source_name`, if `stored_version` cannot be read."""
        if stored_version not in (*self.migrations, self.version):
            raise self.error_class(
                f"{source_name} has format {stored_version}, and this release reads formats up to "
                f"{self.version}: upgrade cmlp",
                value=stored_version,
            )

    def upgrade_content(self, content: T, stored_version: int) -> T:
        """Return `content` after every migration from `stored_version` to `version`."""
        for version in range(stored_version, self.version):
            content = self.migrations[version](content)
        return content
