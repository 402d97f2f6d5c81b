"""A table as people save it gives the clean file's result, or a message that says why not."""

import numpy as np
import pytest
import torch

from example.tables import read_table

FEATURES, LABELS = [[1.5, -2], [0.25, 30], [4, 0]], ["cat", "dog", "cat"]
CLEAN = "a,b,kind\n1.5,-2,cat\n0.25,30,dog\n4,0,cat\n"


@pytest.fixture
def read(tmp_path):
    def read(text, label=None, header=None, columns=None, **more):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / "t.csv", label, header, columns, **more)

    return read


@pytest.mark.parametrize(
    "text, arguments",
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", ";").replace(".", ","), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", " , "), {}),
        ("\n,,\n" + CLEAN.replace("\n", "\n\n") + ",,\n  \n", {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace("cat", '"cat"').replace("1.5", '"1.5"').strip(), {}),
        (CLEAN.split("\n", 1)[1], {}),
        ("\ufeff" + CLEAN.split("\n", 1)[1].replace(",", ";").replace(".", ","), {}),
        ("kind,a,b\ncat,1.5,-2\ndog,0.25,30\ncat,4,0", {"label": "kind"}),
        ("cat,1.5,-2\ndog,0.25,30\ncat,4,0", {"label": "0"}),
        ("b,kind,a\n-2,cat,1.5\n30,dog,0.25\n0,cat,4", {"columns": ["a", "b"]}),
        (CLEAN.replace("a,b", "2020,2021"), {"header": True}),
        ("PassengerId,a,b,kind\n1,1.5,-2,cat\n2,0.25,30,dog\n3,4,0,cat", {}),
        ("a;b;kind;code\n1,5;-2;cat;1.001\n0,25;30;dog;x\n4;0;cat;x", {"id_columns": ["code"]}),
    ],
)
def test_a_saved_table_gives_the_clean_result(read, text, arguments):
    table = read(text, **arguments)
    assert (table.features.tolist(), table.labels) == (FEATURES, LABELS)


def test_labels_stay_text_and_whole_numbers_are_one_class(read):
    assert read("x,y\n1,NA\n2,None\n3,3.0\n4,3\n5,007").labels == ["NA", "None", "3", "3", "007"]
    assert read("x,y\n1,caf\u00e9\n2,cafe\u0301\n3,caf\u00e9\u200b").labels == ["caf\u00e9"] * 3


def test_a_point_is_a_decimal_mark_where_the_file_shows_it_and_an_id_is_never_a_label(read):
    assert read("a;b;kind\n0.5;1.125;x\n2;3;y").features.tolist() == [[0.5, 1.125], [2, 3]]
    table = read("a,id\n1,007\n2,8", columns=["a"], trained_label="kind")
    assert (table.labels, table.ids) == ([], {"id": ["007", "8"]})


def test_inputs_for_prediction_need_no_label(read):
    for text in ("b,a\n-2,1.5\n30,0.25\n0,4", "1.5,-2\n0.25,30\n4,0"):
        table = read(text, columns=["a", "b"])
        assert (table.features.tolist(), table.labels) == (FEATURES, [])


@pytest.mark.parametrize(
    "text, arguments, message",
    [
        ("", {}, "cannot be read"),
        ("a,b,kind\n", {}, "no rows"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (CLEAN.replace("30", ""), {}, "data row 2 has '' in column 'b'"),
        (CLEAN.replace("30", "n/a"), {}, "data row 2 has 'n/a'"),
        (CLEAN.replace("30", "1e99"), {}, "data row 2 has '1e99'"),
        (CLEAN.replace("dog", ""), {}, "data row 2 has no label"),
        (CLEAN + "1,2,3,cat\n", {}, "Expected 3 fields"),
        (CLEAN + "1,2\n", {}, "data row 4 has no label"),
        ("a;b\n1,000;x\n2,500;y", {}, "decimal or thousands"),
        ("a;b;kind\n0,5;1.723;x\n2;2.500;y", {}, "is 1.723 in column 'b' a decimal or thousands"),
        ("b;kind\n950;x\n1.723;y", {}, "is 1.723 in column 'b' a decimal or thousands"),
        ("kind,a\ncat,1\ndog,2\nTotal,3", {"label": "kind"}, "last row starts with 'Total'"),
        ("name,a,kind\nAnn,1,cat\nBo,2,dog", {}, "pass --id-columns"),
        (CLEAN, {"id_columns": ["name"]}, "header, which has no .'name'."),
        ("0,1,2\n1.5,-2,1\n4,0,0", {}, "--header or --no-header"),
        ("id,2020,kind\n1.5,-2,cat\n4,0,dog", {}, "--header or --no-header"),
        ("2020,2021,kind\n1.5,-2,cat\n4,0,cat", {}, "--header or --no-header"),
        ("?,2,cat\n1.5,-2,cat\n4,0,dog", {}, "--header or --no-header"),
        (",a,kind\n0,1.5,cat\n1,4,dog", {}, "row index"),
        ("My measurements\n" + CLEAN, {}, "Remove any title"),
        ("My measurements,,\n" + CLEAN, {}, "Remove any title"),
        ("kind,a\ncat,1\ndog,2", {}, "If that is the label, pass --label"),
        (CLEAN, {"label": "class"}, "no column 'class'"),
        ("x,y\n" + "".join(f"1,{n / 7}\n" for n in range(50)), {}, "Is 'y' the label"),
        (CLEAN, {"columns": ["a", "c"]}, "the training table's are"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_an_unclear_table_is_refused_with_the_cause(read, text, arguments, message):
    with pytest.raises(SystemExit, match=message):
        read(text, **arguments)


def test_npz_files_give_the_same_table_and_never_unpickle(tmp_path):
    np.savez(tmp_path / "t.npz", X=np.array(FEATURES).reshape(3, 2, 1), target=np.array(LABELS)[:, None])
    table = read_table(tmp_path / "t.npz", "target", None, None)
    assert table.features.equal(torch.tensor(FEATURES)) and table.labels == LABELS
    with pytest.raises(SystemExit, match="found .'X', 'target'."):
        read_table(tmp_path / "t.npz", None, None, None)
    np.savez(tmp_path / "t.npz", x=np.array(FEATURES), y=np.array(LABELS, dtype=object))
    with pytest.raises(SystemExit, match="allow_pickle"):
        read_table(tmp_path / "t.npz", None, None, None)
    np.savez(tmp_path / "t.npz", x=np.array(FEATURES))
    with pytest.raises(SystemExit, match="no labels"):
        read_table(tmp_path / "t.npz", None, None, None)
