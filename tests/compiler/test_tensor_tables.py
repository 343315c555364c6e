"""The CSV tables beside a frozen TensorFlow graph, which `bench` and `import` both read."""

import pytest

import graphc
from graphc.compiler.tensor_tables import read_names, read_table


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('index,name,shape,dtype\r\n0,x:0,"[None, 20]",int32\r\n1,s:0,[],string\r\n,,,\r\n', "utf-8-sig"),
        ("sep=;\nindex;name;shape;dtype\n0;x:0;[None,20];int32\n1;s:0;[];string", "utf-8"),
        ("index\tname\tshape\tdtype\n0\tx:0\t[None,20]\tint32\n1\ts:0\t[]\tstring\n", "utf-16"),
        ('序号,名称,形状,类型\r0, x, "(-1, 20)", INT32,,\r\r"1","s:0","[]","string"\r', "gbk"),
        ("0,x:0,[None,20],int32\n1,s:0,[],string\n", "ascii"),
        ("Inputs (v2)\nSaved,today\n\n,Tensor,,\ni,Name,Shape,Data type\n0,x,[None,20],int32\n1,s,[],string", "ascii"),
        ('dtype;note;shape;name\nint32;"a, b;\nc";[None,20];x:0\nstring;float32;[];s:0\n', "utf-16-le"),
        ('输入\n类型,形状,名称,序号,备注\nint32,"[None,20]",x:0,0,好\nstring,[],s:0,1,\n', "gbk"),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text, encoding):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert [row[:3] for row in read_table(tmp_path / "t.csv")] == [("x:0", (None, 20), "int32"), ("s:0", (), "string")]
    assert [name.removesuffix(":0") for name in read_names(tmp_path / "t.csv")] == ["x", "s"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0,x:0,[2],flaot32", "t.csv:2:1: unknown dtype 'flaot32'; did you mean 'float32'"),
        ("0,x:0,[two],float32", r"t.csv:2:1: cannot read the shape '\[two\]'"),
        ("x:0,float32", "t.csv:2:1: a row has"),
        ("", "lists no tensor"),
    ],
)
def test_a_mistake_in_a_table_is_placed(tmp_path, row, cause):
    (tmp_path / "t.csv").write_text(f"index,name,shape,dtype\n{row}\n")
    with pytest.raises(graphc.GraphcError, match=cause):
        read_table(tmp_path / "t.csv")


def test_columns_that_cannot_be_told_apart_are_not_guessed(tmp_path):
    (tmp_path / "t.csv").write_text("a,b,c,d\nx,checked,[2],float32\n")
    with pytest.raises(graphc.GraphcError, match=r"t\.csv:2:1: cannot tell the columns apart"):
        read_table(tmp_path / "t.csv")


@pytest.mark.parametrize(
    "text",
    [
        "index,name\n0,a:0\n1, b\n",
        "number,output\n0,a:0,unknown\n1,b,\nend\n",
        "index,name,shape,dtype\n0,a:0,<unknown>,uint16\n1,b\nend\n",
    ],
)
def test_names_need_no_shapes_or_dtypes(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    assert read_names(tmp_path / "t.csv") == ["a:0", "b"]
