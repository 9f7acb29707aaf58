"""Distinguish comment lines from rows that also start with # or %, such as "#tag" or "% change"."""

from collections.abc import Callable, Sequence

from runtime.encoders import values
from runtime.encoders.headers import normalize_header

from .csv_dialect import CsvLayout, split_line

type LayoutDetector = Callable[[list[str]], CsvLayout | None]

_COMMENT_MARKERS = ("#", "%")


def has_comment_marker(line: str) -> bool:
    """Return whether `line` starts with # or %, so that it may be a comment."""
    return line.lstrip().startswith(_COMMENT_MARKERS)


def is_comment(line: str) -> bool:
    """Return whether `line` starts with a marker that is doubled or is a word by itself."""
    return line.split(maxsplit=1)[:1] in (["#"], ["%"]) or line.startswith(("##", "%%"))


def detect_edge_layout(lines: list[str], detect_layout: LayoutDetector) -> CsvLayout | None:
    """Run `detect_layout` on an edge table's first `lines`, without the comments.

    Leading comments that have the table's column count could be edges. They are returned in
    `comment_rows`, for the caller to check against the node ids.
    """
    layout = detect_layout(["" if is_comment(line) else line for line in lines])
    if layout is None:
        return None
    skipped_lines = filter(is_comment, lines[: layout.first_row.start_line])
    skipped_rows = [split_line(line, layout.separator) for line in skipped_lines]
    column_count = len(layout.first_row.cells)
    return layout._replace(comment_rows=[row for row in skipped_rows if len(row) == column_count])


def detect_node_layout(
    lines: list[str], detect_layout: LayoutDetector, header_names: Sequence[str] | None
) -> CsvLayout | None:
    """Run `detect_layout` on a node table's first `lines`, below the leading block of comments.

    A line of that block is kept if it is the header, or if it parses as a data row.

    Args:
        lines: The first lines of the file.
        detect_layout: Returns the layout of a list of lines, or None if they are all blank.
        header_names: Columns that the header must contain; None for a file without a header.
    """
    is_in_block = [not line.strip() or has_comment_marker(line) for line in lines]
    block_length = is_in_block.index(False) if False in is_in_block else 0
    comment_indices = [index for index in range(block_length) if lines[index].strip()]
    if not comment_indices:
        return detect_layout(lines)
    if header_names is None:
        return _detect_headerless_layout(lines, detect_layout, block_length, comment_indices)
    header_keys = set(map(normalize_header, header_names))
    for start_line in (block_length, comment_indices[-1]) if header_keys else ():
        layout = detect_layout(_clear_lines_before(lines, start_line))
        if layout and header_keys.issubset(map(normalize_header, layout.first_row.cells)):
            return layout
    return detect_layout(lines)


def _clear_lines_before(lines: list[str], start_line: int) -> list[str]:
    """Return `lines` with those before `start_line` emptied, which keeps the line numbers."""
    return [""] * start_line + lines[start_line:]


def _detect_headerless_layout(
    lines: list[str], detect_layout: LayoutDetector, block_length: int, comment_indices: list[int]
) -> CsvLayout | None:
    """Start at the first of `comment_indices` that parses as a row, or else at `block_length`."""
    if (layout := detect_layout(_clear_lines_before(lines, block_length))) is None:
        return None
    # Column 0 is excluded, since it holds the marker.
    numeric_indices = [
        index
        for index, cell in enumerate(layout.first_row.cells)
        if index and cell.strip() and values.is_number(cell)
    ]
    for line_index in comment_indices:
        row = split_line(lines[line_index], layout.separator)
        if len(row) != len(layout.first_row.cells):
            continue
        if not numeric_indices and is_comment(lines[line_index]):
            # Ambiguous: a commented header or a data row. The caller rejects a title here.
            return layout._replace(title_rows=[row])
        if all(values.is_number(row[index]) for index in numeric_indices):
            return detect_layout(_clear_lines_before(lines, line_index))
    return layout
