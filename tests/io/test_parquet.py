"""Parquet files and folders, as pandas, Dask, DuckDB and Spark write them."""

import pickle
import re
import sys
import uuid
from decimal import Decimal

import duckdb
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import locograd as lg
from locograd._io.common import source
from locograd._io.parquet import reading
from tests.support import assert_same

VALUES = np.random.default_rng(0).normal(size=(60, 3))
FRAME = pd.DataFrame(VALUES, columns=["a", "b", "c"])


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


@pytest.fixture
def small(monkeypatch):
    """Chunks of 7 rows of three floats, and batches of 4."""
    monkeypatch.setattr(source, "_CHUNK_BYTES", 7 * 24)
    monkeypatch.setattr(source, "_BLOCK_BYTES", 2 * 24)
    monkeypatch.setattr(reading, "_BATCH_VALUES", 4 * 3)


@pytest.mark.parametrize("group", [1, 5, 25, 60])
def test_any_row_groups_give_the_same_rows(tmp_path, small, group):
    table = lg.from_parquet(write(tmp_path / "t.parquet", FRAME, row_group_size=group))
    assert max(table.chunks[0]) <= 7
    assert_same(table, VALUES, 0)
    assert_same(table[50:3:-3, 1:], VALUES[50:3:-3, 1:], 0)


def test_columns_are_chosen_by_name_or_position(tmp_path):
    path = write(tmp_path / "t.parquet", {"text": ["x", "y"], "Price": [1.5, 2.5], "a.b": [3, 4], "on": [True, False]})
    assert_same(lg.from_parquet(path, ["on", "price", 2, -1], "float32"), np.float32([[1, 1.5, 3, 1], [0, 2.5, 4, 0]]))
    assert_same(lg.from_parquet(path, "a.b", "uint8"), np.uint8([[3], [4]]))
    with pytest.raises(lg.FormatError, match=r"'text' holds string, not numbers.*columns=\['Price', 'a.b', 'on'\]"):
        lg.from_parquet(path)
    for absent in ("cost", 4):
        with pytest.raises(lg.FormatError, match=f"no column {absent!r}; it has"):
            lg.from_parquet(path, absent)


@pytest.mark.parametrize("index", [None, np.arange(60) ** 2, pd.Index(map(str, range(60)), name="id")])
def test_the_index_of_pandas_is_left_out(tmp_path, index):
    (FRAME if index is None else FRAME.set_axis(index)).to_parquet(tmp_path / "t.parquet")
    assert_same(lg.from_parquet(tmp_path / "t.parquet"), VALUES, 0)


def test_an_index_is_read_if_it_is_named(tmp_path):
    FRAME.set_index("a").to_parquet(tmp_path / "t.parquet")
    assert_same(lg.from_parquet(tmp_path / "t.parquet", [0, "a"]), VALUES[:, [1, 0]], 0)


@pytest.mark.parametrize("by_dask", [False, pytest.param(True, marks=pytest.mark.large)])
def test_the_parts_that_dask_writes_stay_in_order(tmp_path, by_dask):
    if by_dask:
        import dask.dataframe as dd

        dd.from_pandas(FRAME, npartitions=12).to_parquet(tmp_path / "d", write_metadata_file=True)
    else:
        for i in range(12):
            write(tmp_path / "d" / f"part.{i}.parquet", FRAME[5 * i : 5 * i + 5].assign(__null_dask_index__=i))
    for path in ("d", "d/", "d/part.*.parquet", "d/*", "**/*.parquet"):
        assert_same(lg.from_parquet(f"{tmp_path}/{path}"), VALUES, 0)


def test_a_folder_of_spark_may_hold_markers_empty_parts_and_other_orders(tmp_path, monkeypatch):
    folder = tmp_path / "run [1]"
    write(folder / "part-00000-c000.snappy.parquet", {"a": pa.array([], pa.null())})
    write(folder / "part-00001-c000.snappy.parquet", FRAME[:20], store_schema=False)
    write(folder / "part-00002-c000.snappy.PARQUET", FRAME[20:50][["c", "a", "b"]])
    write(folder / "part-00003", FRAME[50:])
    write(folder / "_temporary" / "0" / "part-00001.parquet", FRAME)
    for name, content in {"_SUCCESS": "", ".part-00003.crc": "crc", "._part.parquet": "x", "README.md": "#"}.items():
        (folder / name).write_text(content)
    monkeypatch.chdir(folder)
    tables = [lg.from_parquet(path) for path in (folder, ".", "part-*", f"file://{folder}")]
    monkeypatch.chdir(tmp_path)
    for table in tables:
        assert_same(table, VALUES, 0)


@pytest.mark.parametrize("writer", ["pandas", "duckdb"])
def test_partitioned_folders_give_their_keys_as_last_columns(tmp_path, writer):
    frame = FRAME.assign(month=np.arange(60) // 5, rate=np.where(np.arange(60) % 5 < 2, 0.25, 0.5))
    if writer == "pandas":
        frame.to_parquet(tmp_path / "d", partition_cols=["month", "rate"])
    else:
        duckdb.from_arrow(pa.table(frame)).write_parquet(str(tmp_path / "d"), partition_by=["month", "rate"])
    assert_same(lg.from_parquet(tmp_path / "d"), frame.to_numpy(), 0)
    assert_same(lg.from_parquet(tmp_path / "d" / "month=1*", "month", int), np.repeat([1, 10, 11], 5)[:, None])


@pytest.mark.parametrize(
    ("key", "cause"), [("Oslo", "'k' holds string"), ("2024_01", "'k' holds string"), ("NULL", "row 0 .*'k' is null")]
)
def test_a_partition_key_that_is_no_number_is_refused_if_it_is_read(tmp_path, key, cause):
    write(tmp_path / f"k={key}" / "0.parquet", FRAME)
    assert_same(lg.from_parquet(tmp_path, ["a", "b", "c"]), VALUES, 0)
    with pytest.raises(lg.FormatError, match=cause):
        lg.from_parquet(tmp_path)


def test_lists_of_one_length_give_that_many_columns(tmp_path, small):
    grids = np.arange(360.0).reshape(60, 2, 3)
    columns = {
        "list": VALUES.tolist(),
        "large": pa.array(VALUES.tolist(), pa.large_list(pa.float64())),
        "fixed": pa.FixedSizeListArray.from_arrays(VALUES.ravel(), 3),
        "nested": grids.tolist(),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(grids),
        "plain": VALUES[:, 0],
    }
    expected = np.hstack([VALUES] * 3 + [grids.reshape(60, 6)] * 2 + [VALUES[:, :1]])
    assert_same(lg.from_parquet(write(tmp_path / "t.parquet", columns, row_group_size=25)), expected, 0)


def test_the_arrays_and_decimals_of_duckdb_are_read(tmp_path):
    query = "select [i, 2 * i]::float[2] as v, i * 0.1 as d, (i + 9007199254740993)::decimal(20) from range(4) t(i)"
    duckdb.sql(query).write_parquet(path := str(tmp_path / "t.parquet"))
    assert_same(lg.from_parquet(path, ["v", "d"]), [[0, 0, 0], [1, 2, 0.1], [2, 4, 0.2], [3, 6, 0.3]], 0)
    assert_same(lg.from_parquet(path, 2, "int64"), np.arange(4)[:, None] + 2**53 + 1)


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(
    ("good", "bad", "dtype", "cause"),
    [
        (1.0, None, None, "is null"),
        ([1, 2], None, None, "is null, where a list"),
        ([1, 2], [1, None], None, "is null"),
        ([1, 2], [1], None, "has a list of 1 values, but the first row has 2"),
        ([1, 2], [], None, "has a list of 0 values"),
        ([[1], [2]], [[1, 2], []], None, "has a list of 2 values, but the first row has 1"),
        (1.0, 1.5, "int32", "has 1.5, which int32 cannot hold"),
        (1.0, 2.0**63, "int64", "has 9.2.*cannot hold"),
        (1, -1, "uint64", "has -1, which uint64"),
        (1, 2, "bool", "has 2, which bool"),
        (1.0, 1e300, "float32", "has 1e.300, which float32"),
        (Decimal("1.0"), Decimal("1.5"), "int8", "has 1.5, which int8"),
    ],
)
def test_a_bad_value_is_named_by_file_row_and_column(tmp_path, small, statistics, good, bad, dtype, cause):
    write(tmp_path / "0.parquet", {"x": [good] * 3})
    write(tmp_path / "1.parquet", {"x": [good] * 33 + [bad, good]}, row_group_size=20, write_statistics=statistics)
    with pytest.raises(lg.FormatError, match=rf"1\.parquet cannot be read: row 33 .* column 'x' {cause}"):
        lg.from_parquet(tmp_path, dtype=dtype).compute()


@pytest.mark.parametrize("first", [None, []])
def test_a_first_row_without_a_length_is_refused(tmp_path, first):
    with pytest.raises(lg.FormatError, match="row 0 of column 'x' is null or an empty list"):
        lg.from_parquet(write(tmp_path / "t.parquet", {"x": [first, [1]]}, write_statistics=False))


def test_nulls_are_refused_at_once_unless_they_are_filled_or_not_read(tmp_path):
    frame = pd.DataFrame({"a": [1.0, np.nan], "n": pd.array([None, 2**53 + 1], "Int64"), "b": [1, 2], "none": None})
    frame.to_parquet(path := tmp_path / "t.parquet")
    with pytest.raises(lg.FormatError, match=r"row 1 .*'a' is null.*fill_value"):
        lg.from_parquet(path)
    assert_same(lg.from_parquet(path, "b"), [[1.0], [2.0]])
    assert_same(lg.from_parquet(path, ["a", "none"], fill_value=lg.nan), [[1, np.nan], [np.nan, np.nan]])
    assert_same(lg.from_parquet(path, "n", int, fill_value=-1), [[-1], [2**53 + 1]])
    with pytest.raises(ValueError, match="fill_value must be a number that int64 can hold"):
        lg.from_parquet(path, dtype=int, fill_value=lg.nan)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"a": [3]}, "no column 'b'"),
        ({"a": [3], "b": [1], "c": [1]}, r"a column 'c' that .*0\.parquet lacks"),
        ({"a": [3], "b": [[1]]}, "column 'b' holds list"),
        ({"a": [3], "b": pd.to_datetime(["2024"])}, "column 'b' holds timestamp"),
    ],
)
def test_files_that_disagree_are_refused(tmp_path, columns, cause):
    write(tmp_path / "0.parquet", {"a": [1.5], "b": [2]})
    write(tmp_path / "1.parquet", columns)
    with pytest.raises(lg.FormatError, match=rf"1\.parquet cannot be read: .*{cause}"):
        lg.from_parquet(tmp_path)
    assert_same(lg.from_parquet(tmp_path, "a"), [[1.5], [3]])


def test_a_file_without_rows_gives_an_empty_tensor(tmp_path):
    assert_same(lg.from_parquet(write(tmp_path / "t.parquet", FRAME[:0])), VALUES[:0])


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:200] + bytes(8) + b[208:]])
def test_a_damaged_file_is_named(tmp_path, damage):
    write(tmp_path / "0.parquet", FRAME)
    path = write(tmp_path / "1.parquet", FRAME, write_page_checksum=True)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(lg.FormatError, match=r"1\.parquet cannot be read: it is cut short, damaged"):
        lg.from_parquet(tmp_path).compute()


def test_paths_without_a_dataset_are_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent", tmp_path / "*.parquet", tmp_path / "absent" / "*"):
        with pytest.raises(FileNotFoundError, match=re.escape(str(path))):
            lg.from_parquet(path)
    write(tmp_path / "table" / "0.parquet", FRAME)
    (tmp_path / "table" / "_delta_log").mkdir()
    for path in ("table", "table/*.parquet", "t*"):
        with pytest.raises(lg.FormatError, match="Delta Lake"):
            lg.from_parquet(tmp_path / path)
    write(tmp_path / "ice" / "data" / "0.parquet", FRAME)
    (tmp_path / "ice" / "metadata").mkdir()
    (tmp_path / "ice" / "metadata" / "v1.metadata.json").touch()
    for path in ("ice", "ice/data", "ice/data/*.parquet"):
        with pytest.raises(lg.FormatError, match="Iceberg"):
            lg.from_parquet(tmp_path / path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match=r"\[parquet\]"):
        lg.from_parquet(tmp_path)


def test_a_file_that_changes_is_refused_and_a_new_one_is_left_out(tmp_path, small, anywhere):
    path = write(tmp_path / "1.parquet", FRAME)
    table = lg.from_parquet(tmp_path)
    write(tmp_path / "0.parquet", FRAME)
    assert_same(table[:7], VALUES[:7], 0)
    write(path, FRAME[::-1])
    with pytest.raises(lg.FormatError, match=r"1\.parquet cannot be read: it has changed"):
        table[7:14].compute()
    assert_same(lg.from_parquet(path), VALUES[::-1], 0)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"1\.parquet"):
        table.compute()


def test_a_url_may_be_a_file_a_folder_or_a_glob(small):
    url = f"memory://{uuid.uuid4().hex}"
    for i in range(2):
        FRAME[30 * i : 30 * i + 30].to_parquet(f"{url}/k={i}/part.parquet")
    fsspec.filesystem("memory").pipe(f"{url}/_temporary/part.parquet", b"")
    for path in (url, f"{url}/*/*.parquet", f"{url}/k=*"):
        assert_same(table := lg.from_parquet(path), np.c_[VALUES, np.arange(60) // 30], 0)
    assert_same(lg.from_parquet(f"{url}/k=1/part.parquet"), VALUES[30:], 0)
    FRAME[:30].to_parquet(f"{url}/k=1/part.parquet")
    with pytest.raises(lg.FormatError, match="has changed"):
        table.compute()


def test_a_loader_gives_each_row_once(tmp_path, small, anywhere):
    for i in range(3):
        write(tmp_path / f"{i}.parquet", FRAME[20 * i : 20 * i + 20], row_group_size=13)
    table = lg.from_parquet(tmp_path)
    loader = lg.DataLoader(table[:, :2], table[:, 2], lg.arange(60), batch_size=16, shuffle=True)
    x, y, rows = map(np.concatenate, zip(*(lg.compute(*batch) for batch in loader), strict=True))
    assert sorted(rows) == list(range(60)) != list(rows)
    assert_same(np.c_[x, y], VALUES[rows], 0)


def test_a_large_tensor_is_pickled_as_its_files(tmp_path):
    table = lg.from_parquet(write(tmp_path / "t.parquet", FRAME))
    pickled = pickle.dumps(lg.broadcast_to(table, (1 << 20, 60, 3)))
    assert len(pickled) < 5000
    assert_same(pickle.loads(pickled)[5], VALUES, 0)


def test_a_huge_row_group_is_decoded_once_and_never_held_whole(tmp_path, monkeypatch):
    values = np.random.default_rng(0).random(2_000_000)
    path = write(tmp_path / "t.parquet", {"x": values}, row_group_size=len(values), use_dictionary=False)
    monkeypatch.setattr(source, "_CHUNK_BYTES", 1 << 19)
    monkeypatch.setattr(reading, "_BATCH_VALUES", 1 << 14)
    before, decoded, held, iter_batches = pa.total_allocated_bytes(), [], [], pq.ParquetFile.iter_batches

    def watched(*arguments, **options):
        for batch in iter_batches(*arguments, **options):
            decoded.append(len(batch))
            held.append(pa.total_allocated_bytes() - before)
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", watched)
    table = lg.from_parquet(path)
    assert not decoded and len(table.chunks[0]) > 30
    reader, edges = table._node.inputs[0].payload, np.cumsum([0, *table.chunks[0]])
    assert_same(np.concatenate([reader.read((edges[i : i + 2], (0, 1))) for i in range(len(edges) - 1)])[:, 0], values)
    assert sum(decoded) == len(values) and max(held) < values.nbytes / 4
