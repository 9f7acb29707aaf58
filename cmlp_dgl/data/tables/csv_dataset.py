"""Describe a directory in the format of `dgl.data.CSVDataset` as `Tables`.

DGL's own loader is not used, because it leaves a cache in the directory that goes stale.
"""

from dataclasses import replace
from pathlib import Path

import yaml

from runtime import InputError

from .reading import TextOptions, open_table
from .spec import Tables


def read_table_spec(directory: Path) -> Tables:
    """Return the `Tables` that `directory`/meta.yaml describes.

    Raises:
        InputError: meta.yaml is malformed, or does not list exactly one node and one edge file.
    """
    metadata_path = directory / "meta.yaml"
    try:
        metadata = yaml.safe_load(metadata_path.read_text("utf-8-sig"))
        (node_metadata,) = metadata["node_data"]
        (edge_metadata,) = metadata["edge_data"]
        separator = str(metadata.get("separator", ","))
        node_path = directory / node_metadata["file_name"]
        edge_path = directory / edge_metadata["file_name"]
    except (yaml.YAMLError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{metadata_path} must list one node file and one edge file, each as a file_name "
            "under node_data or edge_data"
        ) from error
    spec = Tables(
        node_path,
        edge_path,
        label="label",
        id=node_metadata.get("node_id_field", "node_id"),
        source=edge_metadata.get("src_id_field", "src_id"),
        target=edge_metadata.get("dst_id_field", "dst_id"),
        separator=separator,
    )
    column_names = open_table(node_path, text_options=TextOptions(separator=separator)).column_names
    return replace(spec, columns={"feat": "vector"}) if "feat" in column_names else spec
