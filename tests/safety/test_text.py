"""Text from a spec never becomes code, a formula or a path. The tests of the reports hold that for markup."""

import ast
import csv
import io
import json
import re
import tokenize

import pytest
from support import assert_verified, case, spec

import graphc
from graphc.compiler.artifact import staged, write_files
from graphc.compiler.targets import NAMES, Options, get_target
from graphc.verifier.bench.chart import chart
from graphc.verifier.bench.report import Benchmark, Row
from graphc.verifier.bench.worker.timing import Timing

PRINTABLE = [
    '"; boom() #',
    "'; boom() #",
    '"""; boom(); """',
    "'''\"; boom(); '''",
    "boom\\",
    '\\"); boom() #\\x\\N{',
    "{boom()} {{boom()}} {% boom %} %(boom)s",
    "-*- coding: rot13 -*-",
    "*/ boom(); /* </script>",
    "=boom(), @boom|+1",
    "../../boom",
]
BREAKS = "".join(f"{mark}boom()" for mark in ("\n", "\r", "\x0c", "\x1c", "\x85", "\u2028", "\u2029", "\x1b"))


def written(folder, text, breaks="", dim="n"):
    """A spec with the text in every place that takes any. A file's name and a text param may also break lines."""
    stem = f"{text}{breaks}".replace("/", "-")
    x, w, s, y, inner = (f"{text} {letter}" for letter in "xwsyg")
    block = {
        "description": text + breaks,
        "inputs": {x: [dim, 16]},
        "weights": {w: {"shape": [16, 16], "from": "{key}.{i}"}},
        "nodes": [{"op": "linear", "name": f"{text} n", "in": [x, w], "out": y}],
        "outputs": [y],
    }
    nodes = [
        {"call": inner, "name": f"{text} c", "repeat": 2, "in": x, "out": f"{text} h"},
        {"op": "constant", "value": list(range(16)), "out": f"{text} k"},
        {"op": "add", "in": [f"{text} h", f"{text} k"], "out": y},
        {"op": "slice", "name": f"{text} guard", "in": y, "stop": f"{dim} - 1", "out": f"{text} cut"},
        {"op": "add", "in": [s, f"{text} k"], "out": s},
        {"op": "gather", "name": f"{text} check", "in": [w, f"{text} i"], "out": f"{text} rows"},
    ]
    model = spec(nodes, [y, f"{text} cut", f"{text} rows"], dtype="float16", description=text + breaks)
    model |= {"params": {"key": {"text": text + breaks}}, "dims": {dim: 3}, "graphs": {inner: block}}
    model |= {"inputs": {x: [dim, 16], f"{text} i": {"shape": [2], "dtype": "int64"}}}
    model |= {"weights": {w: [4, 16]}, "state": {s: [16]}}
    del model["name"]
    (path := folder / f"{stem}.json").write_text(json.dumps(model))
    return graphc.load(path)


def code_of(graph, target):
    """The syntax of each source file that may depend on the spec, without what its strings say."""
    code = {}
    for name, content in get_target(target).generate(graph, Options()).items():
        code[name] = None
        if name.endswith(".py") and re.search("boom|rot13", content):
            assert tokenize.detect_encoding(io.BytesIO(content.encode()).readline)[0] == "utf-8"
            assert len(content.splitlines()) == content.count("\n"), "an editor would show a line that Python does not"
            tree = ast.parse(content.encode())
            for node in ast.walk(tree):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    node.value = ""
            code[name] = ast.dump(tree)
    return code


@pytest.mark.parametrize("target", NAMES)
def test_punctuation_in_any_text_changes_nothing_but_strings(tmp_path, target):
    for text in PRINTABLE:
        tame = written(tmp_path, *(re.sub(r"[^\w.]", "~", part) for part in (text, BREAKS)))
        code = code_of(written(tmp_path, text, BREAKS), target)
        assert code["model.py"] and code == code_of(tame, target), text


@pytest.mark.parametrize("target", [case(name, slow=name != "torch") for name in NAMES])
def test_a_spec_full_of_such_text_gives_the_right_values(tmp_path, verify_on, target):
    graph = written(tmp_path, "".join(PRINTABLE[i] for i in (2, 5, 6, 8)), "\nboom()", dim="__import__")
    assert_verified(verify_on(target, graph))


def test_no_cell_of_a_table_is_a_formula_and_no_label_is_markup():
    labels = ["=boom()", "+1", "-1", "@boom", "\t=boom()", " =boom()", "a\r=boom()", 'a",=boom()', "<img src=x>"]
    rows = [Row(text, text, "torch", "cpu", {"n": 1}, 1, check=text, timing=Timing()) for text in labels]
    for row in rows:
        row.status = "failed"
    machine = {"processor": "", "cores": 1, "load_before": None}
    report = Benchmark("forward", machine, {"threads": 1, "processes": 1, "rounds": 1, "block_seconds": 1}, rows)
    table = list(csv.reader(io.StringIO(report.to_csv(), newline="")))
    assert len(table) == 1 + len(rows) and not any(re.match(r"\s*[=+@-]", cell) for row in table for cell in row)
    assert "<img" not in (page := chart(report)) and "&lt;img" in page


@pytest.mark.slow
@pytest.mark.parametrize("text", ["=boom()", "-boom", "../../boom"])
def test_tensorflows_tables_and_datasets_take_no_formula_or_path_from_a_name(tmp_path, text):
    model = spec([{"op": "relu", "in": text, "out": f"{text}2"}], [f"{text}2"], dims={"n": 2}, inputs={text: ["n"]})
    out = graphc.build({**model, "name": text}, "tensorflow", tmp_path / "a" / "b" / "out", datasets=[2])
    assert all(path.is_relative_to(out) for path in tmp_path.rglob("*") if path.is_file())
    for side in ("input", "output"):
        assert (out / "dataset" / f"{side}_tensor_datas_2.json").exists()
        (row,) = csv.DictReader(io.StringIO((out / f"{side}_tensors.csv").read_text()))
        assert row["name"][0].isalnum()


@pytest.mark.parametrize("name", ["../../up", "/absolute", "..", ".", "a/../../b", "C:\\x", "~", "\u540d" * 200])
def test_the_default_folder_is_under_build_whatever_the_name(command, tmp_path, name):
    (tmp_path / "m.json").write_text(
        json.dumps(spec([{"op": "neg", "in": "x", "out": "y"}], name=name, inputs={"x": [1]}))
    )
    printed = command("build", "m.json", "-t", "torch", status=2 * (len(name) == 200))
    assert len(list(tmp_path.glob("build/*/torch/model.py"))) == 1 or "File name too long" in printed


def test_a_repro_stays_in_its_folder_and_its_script_holds_no_text_of_the_spec(command, tmp_path):
    name = "../../$(boom) `boom` '"
    model = spec([{"op": "neg", "in": name, "out": f"{name}2"}], [f"{name}2"], name=name, inputs={name: [2]})
    (tmp_path / "m.json").write_text(json.dumps(model))
    (tmp_path / "y.json").write_text(json.dumps({name: [1, 2], f"{name}2": [1, 2]}))
    command("verify", "m.json", "--against", "y.json", "--repro", "a/b/repro", status=1)
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {tmp_path, tmp_path / "a/b/repro"}
    assert "boom" not in (tmp_path / "a/b/repro/rerun.sh").read_text()
    assert list(graphc.load(tmp_path / "a/b/repro/spec.yaml").inputs) == [name]


def test_a_tampered_manifest_or_journal_moves_nothing_outside_the_folder(tmp_path):
    out, victim = graphc.build("mlp", "torch", tmp_path / "out"), tmp_path / "victim"
    victim.write_text("mine")
    (out / "link").symlink_to(tmp_path)
    ways = ["../victim", str(victim), "link/victim", "sub/../../victim", "../out/../victim", "", "\0"]
    manifest = json.loads((out / "manifest.json").read_text())
    (out / "manifest.json").write_text(json.dumps({**manifest, "files": manifest["files"] * 2 + ways}))
    (draft := out / ".graphc-draft-x").mkdir()
    moves = [move for way in ways for move in (["taken", way], [way.replace("victim", "planted"), "run.py"])]
    (draft / "moves.json").write_text(json.dumps(moves))
    graphc.build("lenet5", "torch", out)
    assert victim.read_text() == "mine" and sorted(path.name for path in tmp_path.iterdir()) == ["out", "victim"]
    assert not draft.exists() and not (out / "taken").exists()


def test_a_build_does_not_write_through_a_link(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "dataset").symlink_to(tmp_path)
    with pytest.raises(graphc.GraphcError, match=r"dataset/a\.json"), staged(tmp_path / "out") as stage:
        write_files(stage, {"dataset/a.json": "", "manifest.json": "{}"})
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_message_passes_no_control_character_to_the_terminal(tmp_path):
    (tmp_path / "m.yaml").write_text('graphc: 1\nparams: {a: "\\e[2J"}\nnodes: []\noutputs: []\n')
    (tmp_path / "n.yaml").write_text("graphc: \x1b[2J")
    for name in ("m.yaml", "n.yaml"):
        with pytest.raises(graphc.GraphcError, match=r"\?\[2J") as raised:
            graphc.load(tmp_path / name)
        assert "\x1b" not in str(raised.value)
