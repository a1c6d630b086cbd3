"""CSV as people save it gives the clean file's values, or an error that names the line and the cause."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

import locograd as lg
from locograd._io.csv import reading
from tests.support import assert_same

CLEAN = "id,width,price\n1,2.5,-3\n2,0.125,1e3\n3,10.25,5\n"
VALUES = np.array([[1, 2.5, -3], [2, 0.125, 1000], [3, 10.25, 5]])
BARE = CLEAN.partition("\n")[2]


@pytest.fixture
def read(tmp_path):
    def opened(text, *arguments, **options):
        (tmp_path / "x.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return lg.from_csv(tmp_path / "x.csv", *arguments, **options)

    return opened


FORMS = {
    "clean": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "tabs and decimal commas": lambda text: text.replace(",", "\t").replace(".", ","),
    "spaces": lambda text: text.replace(",", "  ").replace("\n", " \n"),
    "padded": lambda text: text.replace(",", " , "),
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last line end": str.strip,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n   \n"),
    "title": lambda text: "Sales in 2024\n\n" + text,
    "title in a spreadsheet": lambda text: "Sales,,\n,,\n" + text,
    "title just above": lambda text: "Sales\n" + text,
    "comment": lambda text: "# made by a script\n" + text,
    "quoted": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
    "trailing separator": lambda text: text.replace("\n", ",\n"),
    "minus sign": lambda text: text.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_values(read, form):
    assert_same(read(FORMS[form](CLEAN)), VALUES, 0)
    assert_same(read(FORMS[form](BARE)), VALUES, 0)
    assert_same(read(FORMS[form](CLEAN), ["price", "ID"]), VALUES[:, [2, 0]], 0)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a,b\n1,\n,2\nNA, \n", {}, [[1, np.nan], [np.nan, 2], [np.nan, np.nan]]),
        ("1,,3\n4,5,6\n", {}, [[1, np.nan, 3], [4, 5, 6]]),
        ('x\n1.5\n""\n2\n', {}, [[1.5], [np.nan], [2]]),
        ("Title\n\nx\n1\n", {}, [[1]]),
        ("Rows:,2\nSite:,North\n\na,b,c\n1,2,3\n4,5,6\n", {}, [[1, 2, 3], [4, 5, 6]]),
        ('name,x\n"Smith, ""J""\nnext line",1\n5" disk,2\n', {"columns": "x"}, [[1], [2]]),
        ("ann,1,2\nbob,3,4\n", {"columns": [-1, 1, 1]}, [[2, 1, 1], [4, 3, 3]]),
        ("name,2019\nann,1\n", {"columns": ["2019"]}, [[1]]),
        ('a,b\n"1,5",2\n', {}, [[1.5, 2]]),
        ("x\n1,5\n2,5\n", {"separator": ";"}, [[1.5], [2.5]]),
        ("a\tb\n1,234\t2\n", {"decimal": ","}, [[1.234, 2]]),
        ("0,1\n0.5,1.5\n", {"header": 1}, [[0.5, 1.5]]),
        ("0,1\n0.5,1.5\n", {"header": False}, [[0, 1], [0.5, 1.5]]),
        ("0,1\n2,3\n", {"header": False}, [[0, 1], [2, 3]]),
        ("id,tags,x\n1,a|b|c|d,5\n2,e;f,6\n3,g|h,7\n", {"columns": "x"}, [[5], [6], [7]]),
        ("Sales, 2024\n\na\tb\n1\t2\n3\t4\n", {}, [[1, 2], [3, 4]]),
        ("Sales, by year\n\na b\n1 2\n3 4\n", {}, [[1, 2], [3, 4]]),
        ("item;x;y\nnails;1,5;3,25\nglue;2,5;4,5\n", {"columns": [1, 2]}, [[1.5, 3.25], [2.5, 4.5]]),
        ("nails;1,5;3,25\nglue;2,5;4,5\n", {"columns": [1, 2]}, [[1.5, 3.25], [2.5, 4.5]]),
        ("day,x\n2020-01-01 10:00,1\n2020-01-02 10:00,2\n", {"columns": 1}, [[1], [2]]),
        ("day x\n2020-01-01 1\n2020-01-02 2\n", {"columns": 1}, [[1], [2]]),
        ("1,2,3\n4,5,6\n", {}, [[1, 2, 3], [4, 5, 6]]),
        ("2019,1\n2020,2\n", {}, [[2019, 1], [2020, 2]]),
        ("2019\n2020\n", {}, [[2019], [2020]]),
        ("1,5;2,5\n3,5;4,5\n", {}, [[1.5, 2.5], [3.5, 4.5]]),
        ("a,b,c\n1,2,\n3,4,\n", {}, [[1, 2, np.nan], [3, 4, np.nan]]),
        ("a,b\n1,2\n# a note, with, commas\n3,4\n", {}, [[1, 2], [3, 4]]),
        ("x\r\r\n1\r\r\n2\r\r\n", {}, [[1], [2]]),
        (",0,1\n0,0.5,1.5\n", {}, [[0, 0.5, 1.5]]),
        ("a,b\nTrue,inf\nfalse,-inf\n", {}, [[1, np.inf], [0, -np.inf]]),
        ("größe,b\n1,2\n".encode("cp1252"), {}, [[1, 2]]),
        ("name,b\nJosé,2\n".encode("cp1252"), {"columns": "b"}, [[2]]),
        ("#N/A,1\n2,3\n", {}, [[np.nan, 1], [2, 3]]),
        ("#1,1.5\n#2,2.5\n#3,3.5\n", {"columns": 1}, [[1.5], [2.5], [3.5]]),
        ("NA,cat\n1,dog\n", {"columns": 0}, [[np.nan], [1]]),
        ("# 7,8\n#note\n1,2\n3,4\n", {}, [[1, 2], [3, 4]]),
        ("# made by a script\n1 2\n3 4\n", {}, [[1, 2], [3, 4]]),
        ("a,b\n", {}, np.empty((0, 2))),
        ("1,2\n# 3,4\n5,6\n# sum,8\n", {"columns": 1}, [[2], [6]]),
        ('x\n""\n""\n1.5\n', {}, [[np.nan], [np.nan], [1.5]]),
        ("a b\n1 2\n \n3 4\n", {}, [[1, 2], [np.nan, np.nan], [3, 4]]),
        (",Left,,Right,\nid,x,y,x,y\n5,2,3,4,1\n", {}, [[5, 2, 3, 4, 1]]),
        ("Sales in 2024\nfrom 3 shops\n\na b c\n1 2 3\n4 5 6\n", {}, [[1, 2, 3], [4, 5, 6]]),
        pytest.param("# a note\n" * 300 + "1 2\n3 4\n", {}, [[1, 2], [3, 4]], id="many comments"),
    ],
)
def test_awkward_files(read, text, options, expected):
    assert_same(read(text, **options), np.array(expected, float), 0)


@pytest.mark.parametrize("separator", " ,\t")
def test_the_header_that_numpy_writes_as_a_comment(read, separator):
    text = io.StringIO()
    np.savetxt(text, VALUES, delimiter=separator, header=separator.join("abc"))
    assert_same(read(text.getvalue()), VALUES, 0)
    assert_same(read(text.getvalue(), ["c", "a"]), VALUES[:, [2, 0]], 0)


def test_numbers_are_exact(read):
    values = np.random.default_rng(0).normal(size=(300, 2)) * 10.0 ** np.arange(-150, 150)[:, None]
    assert_same(read(pd.DataFrame(values, columns=["a", "b"]).to_csv(index=False)), values, 0)
    assert_same(read(f"{2**62 + 1},3.0\n", dtype="int64"), np.array([[2**62 + 1, 3]]))
    assert_same(read(CLEAN, dtype="float32"), VALUES.astype("float32"), 0)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN + "4,about 2,1\n", {}, "line 5, column 'width': 'about 2' is not a number"),
        ("1,about 2,1\n" + BARE, {}, "line 1, column 1: 'about 2' is not a number"),
        ("a,b\ncm,kg\n1,2\n", {}, "line 2, column 'a'.*header=2"),
        ("#DIV/0!\n1\n2\n", {}, "line 1, column 0: '#DIV/0!' is not a number"),
        ("#REF!,1\n2,3\n", {}, "line 1, column 0: '#REF!' is not a number"),
        ("1.234,5;2 345,6\n9,1;3,5\n", {"separator": ";"}, "line 1, column 0.*thousands"),
        ("name,x\nann,1\n", {}, "line 2, column 'name'.*columns="),
        (CLEAN + "\n4,1", {}, "line 6 has 2 cells, but the table has 3"),
        (CLEAN + "4,1,200.5,1\n", {"columns": [0]}, "line 5 has 4 cells"),
        (CLEAN + '4,1,"1\n5,1,1\n', {"columns": [0]}, "line 5 has a quote that does not close"),
        (CLEAN + "4,1\0002,1\n", {}, "not UTF-8"),
        ("a;b\n1,5;2\n1.234;3\n", {}, "line 3 .* line 2 shows that the decimal mark is ','"),
        ("a\tb\n1,234\t2\n", {}, "line 2.*decimals or thousands"),
        ("x\n1,5\n2,5\n", {}, "line 1 has one cell fewer than line 2.*separator="),
        ("0,1\n0.5,1.5\n", {}, "line 1 .* header or data"),
        ("a,b\n1,\n", {"dtype": "int32"}, "line 2, column 'b': a missing value"),
        ("1,2\n3,256\n", {"dtype": "uint8"}, "line 2, column 1: 256 does not fit uint8"),
        ("1,2.5\n", {"dtype": "int64"}, "2.5 does not fit int64"),
        ("a,b\n1,2020_01\n", {}, "'2020_01' is not a number"),
        ("a,b\n1,70000\n", {"dtype": "float16"}, "70000 does not fit float16"),
        pytest.param("1," * 100_001 + "1\n", {}, "limit of 100,000 columns", id="too wide"),
        pytest.param("1" * (9 << 20), {}, "limit of 8 MiB", id="too long"),
        (CLEAN.encode("utf-16"), {}, "UTF-16"),
        ("\n", {}, "empty"),
        ("", {}, "empty"),
        (CLEAN, {"columns": ["height"]}, "no column 'height'; it has 'id', 'width', 'price'"),
        (CLEAN, {"columns": [3]}, "has 3 columns"),
        ("a,a\n1,2\n", {"columns": ["a"]}, "2 columns named 'a'"),
    ],
)
def test_what_cannot_be_read_is_named(read, text, options, message):
    with pytest.raises(lg.LocogradError, match=message):
        read(text, **options)


@pytest.mark.parametrize(
    ("seed", "rows"), [(0, 6), (1, 6), (2, 6), *(pytest.param(seed, 20, marks=pytest.mark.large) for seed in range(12))]
)
def test_blocks_may_begin_anywhere_even_within_quotes(read, monkeypatch, pretend, seed, rows):
    random = np.random.default_rng(seed)
    pretend(3)
    monkeypatch.setattr(reading, "_BLOCK_BYTES", int(random.integers(5, 3 * rows)))
    monkeypatch.setattr(reading, "_BLOCKS_IN_CHUNK", 1 + seed % 3)
    values, text = random.integers(-99, 99, (rows, 2)) / 4, io.StringIO()
    separator, end = ",;\t"[seed % 3], ["\n", "\r\n"][seed % 2]
    writer = csv.writer(text, delimiter=separator, lineterminator=end)
    writer.writerow(["x", "note", "y"])
    for x, y in values:
        note = "".join(random.choice(["é", '"', "\n", separator, f"\n7{separator}z{separator}7\n"], random.integers(4)))
        writer.writerows([[x, note, y], *[[]] * random.integers(2)])
    loaded = read(text.getvalue(), ["x", "y"])
    assert len(loaded.chunks[0]) > 1
    assert_same(loaded, values, 0)
    with pytest.raises(lg.FormatError, match=rf"line {text.getvalue().count(chr(10)) + 1}, column 'y'"):
        read(text.getvalue() + separator.join("1ab"), ["x", "y"])


@pytest.mark.parametrize("trials", [15, pytest.param(200, marks=pytest.mark.large)])
def test_a_changed_byte_changes_at_most_its_own_row_or_gives_a_clear_error(read, trials):
    random, values, tables = np.random.default_rng(0), np.arange(15).reshape(5, 3) + 0.25, 0
    clean = pd.DataFrame(values, columns=list("abc")).to_csv(index=False, lineterminator="\n").encode()
    for _ in range(trials):
        content, position = bytearray(clean), random.integers(len("a,b,c\n"), len(clean))
        content[position] = random.choice([*b',;"\n\r .-e\t\xff1'])
        try:
            table = read(bytes(content)).compute()
        except lg.FormatError as error:
            assert "line " in str(error)
        else:
            changed, tables = clean[:position].count(b"\n") - 1, tables + 1
            assert_same(np.delete(table, changed, 0), np.delete(values, changed, 0), 0)
    assert 0 < tables < trials


@pytest.mark.parametrize("names", [[0, 1], [0], [2019, 2020], [2019], [400, 410, 425]])
def test_a_header_of_numbers_is_never_taken_for_data(read, names):
    values = np.arange(4 * len(names)).reshape(4, -1) + (5.5 if names[0] == 400 else 5)
    text = pd.DataFrame(values, columns=names).to_csv(index=False)
    with pytest.raises(lg.FormatError, match=r"line 1 .*header=1.*header=False"):
        read(text)
    assert_same(read(text, header=1), values * 1.0, 0)
    assert_same(read(text, header=False), np.vstack([names, values]) * 1.0, 0)


def test_years_beside_a_name_are_never_taken_for_data(read):
    text = "country,2019,2020\nChad,1,2\nPeru,3,4\n"
    with pytest.raises(lg.FormatError, match="header=1"):
        read(text, [1, 2])
    assert_same(read(text, [1, 2], header=1), [[1.0, 2], [3, 4]], 0)


@pytest.mark.parametrize(("row", "separator"), [(0, ","), (0, "\t"), (1, ";"), (3, ","), (3, "\t")])
def test_a_row_of_empty_cells_keeps_its_place(read, row, separator):
    values = np.arange(8.0).reshape(4, 2) + 0.5
    values[row] = np.nan
    frame = pd.DataFrame(values, columns=["a", "b"])
    assert_same(read(frame.to_csv(index=False, sep=separator)), values, 0)
    assert_same(read(frame.to_csv(index=False, sep=separator, header=False)), values, 0)


def test_a_blank_line_in_one_column_keeps_its_place(read, pretend, monkeypatch):
    pretend(2)
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 3)
    assert_same(read("x\n1\n\n2\n\n\n3\n\n\n"), np.array([[1, np.nan, 2, np.nan, np.nan, 3]]).T, 0)
    assert_same(read("1\n\n2\n"), [[1], [np.nan], [2]], 0)
    with pytest.raises(lg.FormatError, match="header=1"):
        read("x\n\n2\n")
    assert_same(read("x\n\n2\n", header=1), [[np.nan], [2]], 0)
    assert_same(read("x\n\n2\n", header=False), [[2.0]], 0)


@pytest.mark.parametrize(
    ("text", "columns", "message", "options"),
    [
        ("id,x\n1,5\n2,6\nTotal,11\n", "x", "line 4 .*skip_footer=1", {"skip_footer": 1}),
        ("id,x\n1,5\n2,6\n\nΣ,11\n\n", "x", "line 5 .*skip_footer=1", {"skip_footer": 1}),
        ("name,x\nann,5\nbob,6\nTOTAL:,11\n,\n", "x", "line 4 .*skip_footer=2", {"skip_footer": 2}),
        ("x,y\n5,1\n6,2\nSource: a survey\n", "x", "line 4 .*skip_footer=1", {"skip_footer": 1}),
        ("x,y\n5,1\n6,2\n,\n,\n", "x", "line 4 .*skip_footer=2", {"skip_footer": 2}),
        ("length,x\nm,1\n1,5\n2,6\n", "x", "line 2 .*skip_rows=1", {"skip_rows": 1}),
        ("length,x\nm,1\n1,5\n2,6\n", 1, "line 2 .*skip_rows=1", {"skip_rows": 1}),
        ("length,x\nm,kg\n1,5\n2,6\n", "x", "line 2 .*skip_rows=1", {"skip_rows": 1}),
    ],
)
def test_units_and_totals_are_refused_with_advice_that_works(read, text, columns, message, options):
    with pytest.raises(lg.FormatError, match=message):
        read(text, columns)
    assert_same(read(text, columns, **options), [[5.0], [6]], 0)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("id,x\n1,5\n2,6\nTotal,11\nStd,1\n", {"columns": "x"}, "line 4 .*skip_footer=2"),
        ("name,x\nann,5\nbob,6\nTotal sales,11\nSource: us,\n", {"columns": "x"}, "line 4 .*skip_footer=2"),
        ("length,x\nm,1\n1,5\n", {"columns": "x"}, "line 2 .*skip_rows=1"),
        ("\n1\n2\n", {}, "line 1 is blank.*skip_rows=1"),
        (",0.1,0.5\n0,3.5,1.5\n1,2.5,4.5\n", {}, "line 1 .*header=1"),
        ("name,1,2,3\nann,5,6,1\nbob,7,8,1\n", {"columns": [1, 2]}, "line 1 .*header=1"),
        (",".join(f"40{i}.5" for i in range(8)) + "\n" + "3.5,1.5," * 3 + "2,2\n", {}, "line 1 .*header=1"),
        ("a\tb\n1.234\t0,5\n999\t1,5\n", {"columns": "a"}, "line 2 .*decimals or thousands"),
        ("a;b\n1,234;0.5\n999;1.5\n", {"columns": "a"}, "line 2 .*decimals or thousands"),
        ("name,x\nann,1\n\nname,y\ncy,3\n", {"columns": 1}, "line 4, column 'x'"),
        ("ann,1\nbob,2\n\nSource,survey\n", {"columns": 1}, "line 4, column 1"),
        ("a,b\n5,6\n1,2\n3,4\n", {"columns": "1"}, "no column '1'"),
    ],
)
def test_no_row_is_silently_added_dropped_or_rescaled(read, text, options, message):
    with pytest.raises(lg.LocogradError, match=message):
        read(text, **options)


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "# 1", "## b", '# "c", d', "# 2"],
        ["good", "average", "bad", "good", "average"],
        ["A/5 21171", "1", "2", "3", "PC 17599", "4", "5", "6", "7", "W./C. 6607"],
    ],
)
def test_text_in_an_unread_column_may_look_like_comments_units_or_totals(read, labels):
    values = np.arange(len(labels)) + 0.5
    assert_same(read(pd.DataFrame({"label": labels, "x": values}).to_csv(index=False), "x")[:, 0], values, 0)


def test_what_looks_like_units_or_a_total_can_be_data(read):
    text = "id,x\nm,1\n1,5\n2,6\nTotal,7\n"
    assert_same(read(text, "x", skip_rows=0, skip_footer=0), [[1.0], [5], [6], [7]], 0)


def test_the_whole_file_decides_the_decimal_mark(read, pretend, monkeypatch):
    pretend(2)
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 500)
    top = "a;b\n" + "1;2\n" * 300
    assert_same(read(top + "2,5;1,234\n")[-1], [2.5, 1.234], 0)
    assert_same(read(top + "1.234;2.5\n")[-1], [1.234, 2.5], 0)
    assert_same(read("x\n" + "1\n" * 300 + "2,5\n")[-1], [2.5], 0)
    with pytest.raises(lg.FormatError, match=r"line 302 .*decimal='\.'"):
        read(top + "1.234;2\n")
    assert_same(read(top + "1.234;2\n", decimal=".")[-1], [1.234, 2], 0)


def _with_footer(separator):
    text = io.StringIO()
    np.savetxt(text, VALUES, delimiter=separator, header=separator.join("abc"), footer='the end, "of" it\n3 rows')
    return text.getvalue()


WRITERS = {
    "R": '"a" "b" "c"\n"1" 1 2.5 -3\n"2" 2 0.125 1000\n"3" 3 10.25 5\n',
    "R with tabs": '"a"\t"b"\t"c"\n"1"\t1\t2.5\t-3\n"2"\t2\t0.125\t1000\n"3"\t3\t10.25\t5\n',
    "R without quotes": "a b c\nann 1 2.5 -3\nbob 2 0.125 1000\ncy 3 10.25 5\n",
    "savetxt with a footer": _with_footer(" "),
    "savetxt with commas and a footer": _with_footer(","),
    "Excel's first line": "sep=;\n" + CLEAN.replace(",", ";"),
    "Excel's first line and no header": "sep=;\n" + BARE.replace(",", ";"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_what_other_programs_write_gives_the_clean_values(read, writer):
    assert_same(read(WRITERS[writer]), VALUES, 0)
    assert_same(read(WRITERS[writer], [-1, 0]), VALUES[:, [2, 0]], 0)


def test_plain_rows_are_read_as_they_are_beside_a_comment(read):
    """A comment sends a block the slower way, by its cells' text."""

    def outcome(text, **options):
        try:
            return repr(read(text, separator=";", **options).compute().tolist())
        except lg.FormatError:
            return "refused"

    cells = ["1e", "1e+", "0x10", "1 2", "+-1", ".", "-", "1d3", "1_0", "1.5", "1,5", "1.000", "5.", "1;2", " NA", "1;"]
    for cell in [*cells, "-nan(ind)", "+1", "-inf", "1e400", "1;NA", '"2"', "-0", "9007199254740993"]:
        text, dtype = f"a;b\n1;2\n{{}}3;{cell}\n5;6\n", "int64" if cell.isdecimal() else "float64"
        assert outcome(text.format(""), dtype=dtype) == outcome(text.format("# a\n"), dtype=dtype), cell


def test_the_missing_value_of_pandas(read):
    assert_same(read("a,b\n<NA>,1\n2,<NA>\n"), [[np.nan, 1], [2, np.nan]], 0)


def test_workers_count_and_read_the_rows_also_for_a_loader(read, client, monkeypatch):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 40)
    monkeypatch.setattr(reading, "_BLOCKS_IN_CHUNK", 2)
    monkeypatch.setattr("locograd._io.csv.table.Table.survey", pytest.fail)  # on the client only
    values = np.arange(40.0).reshape(20, 2)
    table = read(pd.DataFrame(values, columns=["a", "b"]).to_csv(index=False))
    assert len(table.locales) == 2
    assert_same(table, values, 0)
    loader = lg.DataLoader(table[:, :1], table[:, 1], batch_size=10, shuffle=True)
    x, y = map(np.concatenate, zip(*(lg.compute(*batch) for batch in loader), strict=True))
    assert_same(np.sort(x[:, 0]), values[:, 0], 0)
    assert_same(y, x[:, 0] + 1, 0)
