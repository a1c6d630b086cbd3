"""`from_parquet`: chooses the columns, checks every file's footer against them, and lays out the chunks."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from locograd._base.chunks import even_sizes
from locograd._base.dtypes import FLOAT64, DType, as_dtype
from locograd._base.errors import ArgumentError
from locograd._io.common.folder import Folder
from locograd._io.common.source import row_blocks, slab_shape
from locograd._io.common.tensors import stored_tensor
from locograd._io.parquet.columns import Column, arrow, exactly, list_depth, shape_of_first
from locograd._io.parquet.files import File, find_files, footer_of
from locograd._io.parquet.reading import ParquetReader, Table
from locograd._tensor.tensor import Tensor

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_REQUESTS = 16  # for footers, at once


def from_parquet(
    path: str | os.PathLike[str],
    columns: Iterable[str | int] | str | int | None = None,
    dtype: Any = None,
    *,
    fill_value: float | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Tensor:
    """Open Parquet files as one lazy 2-D tensor.

    The files' footers are read now. The locales read the rows whenever they are needed.

    Parameters
    ----------
    path : str or path
        A file, a folder or a glob, local or at a URL, that every worker can open.
    columns : sequence of str or int, optional
        Names or positions, in the order wanted. By default all but pandas' index, and then those that the folders'
        names hold, as in ``year=2024``. A column of lists of one length gives that many columns.
    dtype : dtype, optional
        By default float64.
    fill_value : number, optional
        What to read for a null, such as NaN. By default a null is refused.
    storage_options : dict, optional
        For fsspec, with a URL.

    Raises
    ------
    FormatError
        Naming the file and the row, for a null, a list of another length, or a number that `dtype` cannot hold.
    """
    arrow("pyarrow.parquet")
    chosen = None if columns is None else [columns] if isinstance(columns, str | int | np.integer) else list(columns)
    if chosen == []:
        raise ArgumentError("columns is empty; leave it out to read them all")
    wanted = FLOAT64 if dtype is None else as_dtype(dtype)
    _check_fill_value(fill_value, wanted)
    files = find_files(*Folder.split(path, storage_options))
    first = next((file for file in files if footer_of(file)[0].num_rows), files[0])
    names = _default_names(first)
    table = Table(_columns(first, names if chosen is None else _choose(first, chosen)), wanted, fill_value)
    survey = partial(_survey, table, first, set(names) if chosen is None else None)
    if first.folder.remote:
        with ThreadPoolExecutor(_REQUESTS) as pool:
            groups = list(pool.map(survey, files))
    else:
        groups = list(map(survey, files))
    heights = [height for height in chain(*groups) if height]
    shape = sum(heights), table.width
    least, most = row_blocks(shape, wanted)[0], slab_shape(shape, wanted)[0]
    tallest = max(heights, default=1)
    # A loader's blocks are whole row groups where they can be. Its shuffled order depends on this.
    block_rows = tallest * max(1, least // tallest) if tallest <= most else even_sizes(tallest, -(-tallest // most))[0]
    reader = ParquetReader.of(files, list(map(sum, groups)), table, block_rows)
    return stored_tensor(reader, (_chunk_rows(heights, most), (table.width,)))


def _check_fill_value(value: Any, dtype: DType) -> None:
    if value is None:
        return
    given = np.asarray(value)
    if given.ndim or given.dtype.kind not in "biuf" or exactly(given[None], dtype)[1].any():
        raise ArgumentError(f"fill_value must be a number that {dtype} can hold, not {value!r}")


def _types(file: File) -> dict[str, Any]:
    """The Arrow type of each column, those of its folders last."""
    types = {field.name: field.type for field in footer_of(file)[1]}
    return types | {key: arrow().scalar(value).type for key, value in file.partitions().items() if key not in types}


def _default_names(file: File) -> list[str]:
    index = (footer_of(file)[1].pandas_metadata or {}).get("index_columns", [])
    return [name for name in _types(file) if name not in index and not _UNNAMED_INDEX.fullmatch(name)]


def _choose(file: File, chosen: Sequence[Any]) -> list[str]:
    types, counted, names = _types(file), _default_names(file), []
    for item in chosen:
        if isinstance(item, str):
            found = [item] if item in types else [name for name in types if name.casefold() == item.casefold()]
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            found = [counted[item]] if -len(counted) <= item < len(counted) else []
        else:
            raise ArgumentError(f"columns are names or positions, not {item!r}")
        if len(found) != 1:
            raise file.folder.fault(file.name, f"it has no column {item!r}; it has {_some(list(types))}")
        names += found
    return names


def _columns(file: File, names: Sequence[str]) -> tuple[Column, ...]:
    """With the lengths of the lists in the file's first row."""
    if not names:
        raise file.folder.fault(file.name, "it has no columns but an index")
    depths = _list_depths(file, names)
    shapes = dict.fromkeys(names, ()) | _list_shapes(file, [name for name in depths if depths[name]])
    return tuple(Column(name, shapes[name]) for name in names)


def _list_shapes(file: File, names: list[str]) -> dict[str, Any]:
    if not names:
        return {}
    footer, schema = footer_of(file)
    with file.parsing(), closing(file.open(footer)) as parquet:
        row = next(parquet.iter_batches(1, columns=names, use_threads=False), None) if footer.num_rows else None
    shapes = {name: shape_of_first(row[name] if row else arrow().array([], schema.field(name).type)) for name in names}
    if row and (empty := [name for name in names if 0 in shapes[name]]):
        raise file.folder.fault(file.name, f"row 0 of column {empty[0]!r} is null or an empty list")
    return shapes


def _list_depths(file: File, names: Sequence[str]) -> dict[str, int]:
    types, counts, depths = _types(file), Counter(footer_of(file)[1].names), {}
    for name in names:
        if name not in types:
            raise file.folder.fault(file.name, f"it has no column {name!r}; pass columns= to read those that all have")
        if counts[name] > 1:
            raise file.folder.fault(file.name, f"it has {counts[name]} columns called {name!r}")
        if (depth := list_depth(types[name])) is None:
            numeric = [other for other in _default_names(file) if list_depth(types[other]) is not None]
            advice = f"Choose others, as in columns={_some(numeric)}" if numeric else "Convert it first"
            raise file.folder.fault(file.name, f"column {name!r} holds {types[name]}, not numbers. {advice}")
        depths[name] = depth
    return depths


def _survey(table: Table, first: File, all_names: set[str] | None, file: File) -> list[int]:
    """Checks that a file has the table's columns, and if `all_names` are read no others. Gives its groups' rows."""
    footer = footer_of(file)[0]
    if not footer.num_rows:  # the types of an empty partition are often unknown
        return []
    depths, other = _list_depths(file, [column.name for column in table.columns]), first.folder.show(first.name)
    if all_names is not None and (extra := [name for name in _default_names(file) if name not in all_names]):
        cause = f"it has a column {extra[0]!r} that {other} lacks; pass columns= to read those that all have"
        raise file.folder.fault(file.name, cause)
    for column in table.columns:
        if depths[column.name] != len(column.shape):
            kinds = _types(file)[column.name], _types(first)[column.name]
            raise file.folder.fault(file.name, f"column {column.name!r} holds {kinds[0]}, but {kinds[1]} in {other}")
    table.constants(file)
    paths = (footer.schema.column(i).path for i in range(footer.num_columns))
    leaves = [i for i, path in enumerate(paths) if path in depths or path.partition(".list.")[0] in depths]
    heights: list[int] = []
    for group in map(footer.row_group, range(footer.num_row_groups)):
        statistics = (group.column(i).statistics for i in leaves)
        if table.fill_value is None and any(each is not None and each.null_count for each in statistics):
            for _ in table.blocks(file, sum(heights), sum(heights) + group.num_rows):
                pass  # which finds the row now, rather than hours into an epoch
        heights.append(group.num_rows)
    return heights


def _chunk_rows(heights: Sequence[int], most: int) -> tuple[int, ...]:
    """Splits the row groups that have over `most` rows, and joins small ones up to a quarter of that."""
    sizes = [0]
    for height in heights:
        if height > most or (sizes[-1] and sizes[-1] + height > most // 4):
            sizes += even_sizes(height, -(-height // most))
        else:
            sizes[-1] += height
    return tuple(filter(None, sizes)) or (0,)


def _some(names: list[str]) -> str:
    return str(names) if len(names) <= 20 else f"{str(names[:20])[:-1]}, ...]"
