"""Writing small point files, and reading them into plain values."""

import numpy as np

from pointprime.datasets.opening import open_points


def save_file(path, content):
    """Write text or bytes, without translating line endings, and return `path`."""
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_table(path, fields=None, **options):
    """Return the coordinates and `fields`, by default all, as (points, 3 + fields)."""
    cloud = open_points(path, **options)
    fields = cloud.fields if fields is None else fields
    blocks = [
        np.column_stack([chunk.xyz, *chunk.fields.values()]) for chunk in cloud.read_chunks(fields)
    ]
    return np.concatenate([np.empty((0, 3 + len(fields))), *blocks])


def write_copy(path, columns, /, unchanged=None, **options):
    """Write a copy with `columns` beside `path`, and return its path."""
    target = path.with_name(f"copy-{path.name}")
    arrays = {name: np.asarray(values) for name, values in columns.items()}
    mask = None if unchanged is None else np.array(unchanged, bool)
    open_points(path, **options).write_copy(target, arrays, mask)
    return target
