"""What a verdict says about how much it shows."""

import json
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import save_file
from support import golden, spec

import graphc
from graphc.verifier.report.headline import percent
from graphc.verifier.report.junit import junit

CHAIN = spec(
    [
        {"op": "linear", "in": ["x", "w"], "out": "a"},
        {"op": "silu", "in": "a", "out": "b"},
        {"op": "tanh", "in": "x", "out": "unused"},
        {"op": "linear", "in": ["b", "w"], "out": "c"},
        {"op": "add", "in": ["c", "x"], "out": "y"},
    ],
    dtype="float16",
    dims={"n": 8},
    inputs={"x": ["n", 32]},
    weights={"w": [32, 32]},
)
TENSORS = golden(graphc.load(CHAIN))


def judged(names, more=(), **options):
    report = graphc.verify(CHAIN, against={name: TENSORS[name] for name in names} | dict(more), **options)
    return report, report.to_dict()["results"][0]


@pytest.mark.parametrize(
    ("names", "options", "said"),
    [
        ("abcy", {}, "4 of 4 nodes (100%) were judged alone."),
        ("acy", {}, "2 of 4 nodes (50%) were judged alone."),
        ("y", {}, "0 of 4 nodes (0%) were judged alone."),
        ("a", {}, "1 of 4 nodes (25%) were judged alone. The node-by-node stage could not judge 3 node(s)."),
        ("ay", {"nodes": ["a"]}, "1 of 1 nodes (100%) were judged alone."),
    ],
)
def test_the_share_of_nodes_that_were_judged_alone(names, options, said):
    report, result = judged(names, **options)
    alone, total = int(said[0]), int(said[5])
    assert said in str(report) and said in junit(report)
    assert result["judged_alone"] == {"nodes": alone, "total": total, "share": alone / total}


def test_an_error_well_below_what_could_hide_passes_and_one_above_it_fails():
    report, result = judged("y")
    hidden = result["could_hide"]["end_to_end"]
    assert hidden["tensor"] == "y" and f"{percent(hidden['error'])} end to end ('y')" in str(report)
    for share, passes in (0.5, True), (1.5, False):
        assert judged("", {"y": TENSORS["y"].double() * (1 + share * hidden["error"])})[0].passed is passes


def test_what_could_hide_is_the_largest_allowed_error_and_none_where_all_is_exact():
    result = judged("abcy")[1]
    assert result["could_hide"]["node_by_node"]["error"] == max(f["allowed_error"] for f in result["nodes"])
    moved = spec([{"op": "identity", "in": "x", "out": "y"}], inputs={"x": [3]})
    assert "would still pass: none node by node, none end to end." in str(
        graphc.verify(moved, against=golden(graphc.load(moved)))
    )


def test_a_dump_that_mostly_matched_nothing_is_called_so_however_many_weights_it_holds(command, tmp_path):
    strangers = {f"block{number}": torch.ones(1) for number in range(2)}
    report, result = judged("xwy", strangers)
    assert result["mostly_unmatched"] and "2 of its 3 tensors" in str(report) and "unmatched" in repr(report)
    assert not judged("xwcy", strangers)[1]["mostly_unmatched"]
    (tmp_path / "m.json").write_text(json.dumps(CHAIN))
    save_file({"y": TENSORS["y"], **strangers}, tmp_path / "d.safetensors")
    assert "passed (most tensors unmatched)" in command("verify", "m.json", "--against", "d.safetensors")


def test_extra_tensors_are_no_warning_when_the_dump_covers_the_nodes():
    report, result = judged("xwabcy", {f"inner{number}": torch.ones(1) for number in range(9)})
    assert result["mostly_unmatched"] and "9 of its 13 tensors" in str(report)
    assert "--rename" not in str(report) and "unmatched" not in repr(report)


def test_a_dtype_that_cannot_carry_the_model_is_named():
    nodes = [{"op": "add", "in": ["x", 100], "out": "lifted"}, {"op": "sub", "in": ["lifted", 100], "out": "y"}]

    def report_in(dtype, names=("lifted", "y"), **options):
        graph = graphc.load(spec(nodes, dtype=dtype, inputs={"x": [500]}))
        return graphc.verify(graph, against={name: golden(graph)[name] for name in names}, **options)

    report = report_in("bfloat16")
    (result,) = report.to_dict()["results"]
    off = percent(result["end_to_end"][0]["relative_error"])
    assert report.passed and result["dtype_too_narrow"] and f"but off by {off}" in repr(report)
    assert (
        f"Every kernel is right, but bfloat16 is not precise enough for this model on this data: 'y' is off by {off}"
        in str(report)
    )
    assert "No kernel was found wrong, but bfloat16" in str(report_in("bfloat16", ["y"]))
    assert "off by" not in str(report_in("float16"))
    loose = report_in("bfloat16", atol=1)
    assert "within the given tolerance, but" in str(loose) and not loose.to_dict()["results"][0]["dtype_too_narrow"]


def test_a_cause_inside_a_span_leads_the_table_the_json_and_junit(command, tmp_path):
    (tmp_path / "m.json").write_text(text := json.dumps(CHAIN, indent=1))
    line = text[: text.index('"silu"')].count("\n")
    wrong = (TENSORS["a"].float().sigmoid() @ TENSORS["w"].float().T + TENSORS["x"]).half()
    save_file({"y": wrong}, tmp_path / "d.safetensors")
    shown = command("verify", "m.json", "--against", "d.safetensors", "--json", "r.json", "--junit", "r.xml", status=1)
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (result["cause_node"], result["first_bad_node"]) == ("b", "y") and f"m.json:{line}:" in result[
        "cause_source"
    ]
    assert "b (seen at y)" in shown and f"silu 'b' is the cause: {result['cause']}\n    m.json:{line}:" in shown
    messages = [failure.get("message") for failure in ElementTree.parse(tmp_path / "r.xml").iter("failure")]
    assert messages[0].startswith(f"failed at 'b' (m.json:{line}:") and messages[-1].startswith("'b' is the cause")


def test_percentages():
    assert [percent(share) for share in (0.2912, 0.00089, 1.76, 2.4e-7)] == ["29%", "0.089%", "180%", "2.4e-07"]


@pytest.mark.parametrize(
    ("tensors", "status", "lead"),
    [
        ({"y": TENSORS["y"]}, 0, "Passed: d.safetensors matches the golden (*)."),
        ({"a": -TENSORS["a"]}, 1, "Failed: d.safetensors differs from the golden (*), first at the node 'a'."),
        ({"a": TENSORS["a"]}, 1, "Inconclusive: this run cannot show whether d.safetensors matches the golden (*)."),
    ],
)
def test_the_terminal_leads_with_one_sentence(tensors, status, lead, command, tmp_path):
    (tmp_path / "m.json").write_text(json.dumps(CHAIN))
    save_file(tensors, tmp_path / "d.safetensors")
    shown = command("verify", "m.json", "--against", "d.safetensors", status=status)
    assert shown.splitlines()[0] == lead.replace("*", "graphc's reference run in float64")
