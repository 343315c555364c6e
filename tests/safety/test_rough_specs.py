"""A spec as people save and type it means the same as a clean one, or gets a message with the cause and the line."""

import json

import pytest

import graphc
from graphc.compiler.errors import Span
from graphc.compiler.spec.text import source
from graphc.compiler.spec.text.layout import as_yaml

CLEAN = """\
graphc: 1
name: small  # a comment
dtype: float16
params: {heads: 4, hidden: heads * 8}
dims:
  batch: 2
inputs:
  x: [batch, hidden]
weights:
  w:
    shape: [hidden, hidden]
    from: "fc.weight"
  gain: {shape: [hidden], dtype: float16}
nodes:
  - op: linear
    in: [x, w]
    out: h
  - {op: rms_norm, in: [h, gain], out: y, eps: 0.0001}
outputs: [y]
"""
CHINESE = "\u6a21\u578b\uff0c\u6ce8\u91ca\uff1a"


def meaning(path):
    graph = graphc.load(path)
    declared = [(name, each.type, each.sources) for name, each in graph.declarations().items()]
    nodes = [(node.name, node.op, [value.name for value in node.inputs]) for node in graph.nodes]
    return graph.name, graph.dims, declared, nodes, list(graph.outputs)


@pytest.fixture
def clean(tmp_path):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    return tmp_path / "clean.yaml"


@pytest.mark.parametrize("name", ["m.yaml", "m.yml", "M.YAML", "m.json", "m.JSON", "my \u6a21\u578b (1).txt"])
def test_any_unicode_encoding_line_end_and_file_name(tmp_path, clean, name):
    text = CLEAN.replace("a comment", CHINESE)
    if "json" in name.lower():
        text = json.dumps({**source.read(clean).data, "description": CHINESE}, indent="\t", ensure_ascii=False)
    (path := tmp_path / "a folder" / name).parent.mkdir()
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for end in ("\n", "\r\n", "\r"):
            path.write_bytes(text.replace("\n", end).encode(encoding))
            assert meaning(path) == meaning(clean)


SAME = [
    ("0.0001", "1e-4"),
    ("0.0001", "1E-04"),
    ("0.0001", "'1e-4'"),
    ("dtype: float16\n", "dtype: fp16\n"),
    ("dtype: float16}", "dtype: half}"),
    ("dtype: float16}", "dtype: torch.float16}"),
    ("batch: 2", "batch:\t2\t# tabs\n\t"),
    ("a comment", "a comment\u2028dtype: int8"),
    ("name: small ", f"description: {CHINESE}\nname: small "),
    ("[batch, hidden]", "!!python/tuple [batch, hidden]"),
    ("graphc: 1", "%YAML 1.2\n---\ngraphc: 1"),
    ("[batch, hidden]", "[batch, 'max(heads, hidden)']"),
    ("[batch, hidden]", "\n    - batch\n    - max(heads, hidden)"),
    (
        '    shape: [hidden, hidden]\n    from: "fc.weight"\n  gain: {shape: [hidden], dtype: float16}',
        "    <<: [&base {shape: [&size hidden, *size], dtype: half}, {dtype: int8}]\n    from: fc.weight\n"
        "  gain: {<<: *base, shape: [*size]}",
    ),
]


@pytest.mark.parametrize(("old", "new"), SAME)
def test_another_spelling_means_the_same(tmp_path, clean, old, new):
    assert CLEAN.count(old) == 1
    (tmp_path / "m.yaml").write_text(CLEAN.replace(old, new), encoding="utf-8")
    assert meaning(tmp_path / "m.yaml") == meaning(clean)


@pytest.mark.parametrize("word", ["on", "off", "no", "yes", "n", "2024-01-02"])
def test_a_word_that_old_yaml_reads_as_a_value_is_a_name(tmp_path, word):
    (tmp_path / "m.yaml").write_text(CLEAN.replace("  x:", f"  {word}:").replace("[x, w]", f"[{word}, w]"))
    assert graphc.load(tmp_path / "m.yaml").nodes[0].inputs[0].name == word


REFUSED = [
    ("  batch: 2", "\tbatch: 2", "not tabs"),
    ("  batch: 2", "\xa0\xa0batch: 2", "invisible U+00A0"),
    ("graphc: 1", "graphc:\xa01", "invisible U+00A0"),
    ("op: linear", "op: linear\u200b", "invisible U+200B"),
    ("  batch: 2", "\u3000batch: 2", "full-width"),
    ("dims:", "dims\uff1a", "full-width '\uff1a'"),
    ("in: [x, w]", "in\uff1a[x, w]", "full-width '\uff1a'"),
    ("[x, w]", "[x\uff0cw]", "full-width '\uff0c'"),
    ("[x, w]", "\u3010x, w\u3011", "full-width"),
    ("eps: 0.0001", "name: norm\uff0ceps\uff1a0.0001", "full-width '\uff0c'"),
    ("batch: 2", "batch: \uff12", "full-width"),
    ("heads * 8", "heads \xd7 8", "typographic"),
    ("    out: h", "    in: [x, w]", "duplicate key 'in', first on line 16"),
    ("[batch, hidden]", "[max(batch, 1), hidden]", 'holds a comma: "max(batch, 1)"'),
    ("heads * 8", "min(heads, max(1, 2))", 'holds a comma: "min(heads, max(1, 2))"'),
    ("0.0001", "max(0, 0.0001)", "holds a comma"),
    ("eps: 0.0001", "eps:0.0001", "a space must follow the colon"),
    ("dtype: float16}", "from: layers.{heads}.gain}", "quote text that holds {"),
    ("heads: 4", "heads: yes", "true or false"),
    ("graphc: 1", "```yaml\ngraphc: 1", "leave out the ```"),
    ('"fc.weight"', "\u201cfc.weight\u201d", "typographic '\u201c'"),
    ('"fc.weight"', "[q.weight\uff0ck.weight]", "full-width '\uff0c'"),
    ('"fc.weight"', "fc\u3002weight", "full-width '\u3002'"),
    ("small  #", "small  \uff03", "full-width '\uff03'"),
    ("heads: 4", "heads: 4, kind: {text: \u2018gated\u2019}", "typographic '\u2018'"),
    ("  - op: linear", "  - when: ! heads\n    op: linear", "to negate, write not"),
    ("eps: 0.0001", "when: !(heads > 2)", "to negate, write not"),
    ("gain: {", "gain: {<<: {dtype: int8}, <<: {dtype: half}, ", "duplicate key '<<'"),
    ("    out: h", "    when:\n    out: h", "when: expected a number, a name or an expression, found nothing"),
    ("name: small", "description:\nname: small", "expected a text, found nothing"),
    ("[batch, hidden]", "(batch, hidden)", "expected a shape such as [2, 3]"),
    ("weights:", "---\nweights:", "one document"),
]


@pytest.mark.parametrize(("old", "new", "cause"), REFUSED)
def test_what_could_be_misread_is_refused_with_its_line(tmp_path, old, new, cause):
    assert CLEAN.count(old) == 1
    (tmp_path / "m.yaml").write_text(CLEAN.replace(old, new), encoding="utf-8")
    with pytest.raises(graphc.GraphcError) as raised:
        graphc.load(tmp_path / "m.yaml")
    assert cause in raised.value.message and raised.value.span.line == CLEAN[: CLEAN.index(old)].count("\n") + 1


def test_a_model_given_for_a_spec_is_sent_to_import(tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"\x08\x08\x12\x07pytorch\xff")
    with pytest.raises(graphc.GraphcError, match="graphc import"):
        graphc.load(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "text", [CHINESE, "\u201ca\u201d", ":a", "? a", "max(a", "! a", "<<", "1e5", "a\x85b", "a\u2028b", "a'\t'", "a\n"]
)
def test_a_spec_that_graphc_writes_reads_back_whatever_its_texts(tmp_path, text):
    written = {"name": text, "inputs": {text: [1]}, "nodes": [{"in": [text, "b)"], "params": {text: {"text": text}}}]}
    (tmp_path / "m.yaml").write_text(as_yaml(written), encoding="utf-8")
    assert source.read(tmp_path / "m.yaml").data == written


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_gbk_is_named(tmp_path, end):
    (tmp_path / "m.yaml").write_text(CLEAN.replace("a comment", CHINESE), encoding="gbk", newline=end)
    with pytest.raises(graphc.GraphcError, match=r"m\.yaml:2:\d+: this is not UTF-8 text \(it may be GBK"):
        graphc.load(tmp_path / "m.yaml")


def test_json_is_read_as_the_json_module_reads_it(tmp_path):
    text = (
        '{"a"\n:\t[-0.5E+2,1e3,-7,true,null,[],{}],"' + "k" * 2000 + '":"\\/\\ud83d\\ude00\x7f\x85\u2028\\"]","<<":0}'
    )
    (tmp_path / "m.json").write_text(text, encoding="utf-8")
    assert repr(source.read(tmp_path / "m.json").data) == repr(json.loads(text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"graphc": 1,\n "graphc": 1}', "2:2: duplicate key"),
        ('{"graphc": 1,\n}', r"\d: this is not valid JSON.*comma"),
        ('{\n// a comment\n"graphc": 1}', "2:1: .*JSON has none"),
        ('{"graphc": 1,\n "name"\uff1a"a"}', "2:8: .*full-width"),
        ('{"graphc": 1, "nodes": [],\n "outputs": ["z"]}', "2:14: unknown tensor 'z'"),
        (" \n", "1:1: the file is empty"),
    ],
)
def test_a_mistake_in_json_is_placed(tmp_path, text, cause):
    (tmp_path / "m.json").write_text(text, encoding="utf-8")
    with pytest.raises(graphc.GraphcError, match=cause):
        graphc.load(tmp_path / "m.json")


def test_python_values_of_the_wrong_kind_are_refused(clean):
    with pytest.raises(graphc.GraphcError, match="params map names to values"):
        graphc.load(clean, "float16")
    data = source.read(clean).data
    data["nodes"].append({"call": "g", "in": {(1,): "x"}, "when": False})
    with pytest.raises(graphc.GraphcError, match="expected a name"):
        graphc.load(data)


def test_the_marks_stand_under_the_place_after_wide_characters():
    span = Span("m.yaml", 1, 5, 2, "\u6a21\u578b: ab")
    assert span.excerpt().splitlines()[1] == "      | " + " " * 6 + "^^"
