"""What the constructor of a single operation refuses, and what it ignores."""

import pytest

from graphc.runtimes.atb_sim import AtbRefusalError, AtbWarning, NotSimulatedError
from graphc.runtimes.atb_sim.ops import NOT_SIMULATED, SIMULATED

RMS = {"layerType": "RMS_NORM_NORM"}
PREFILL = {"headNum": 4, "calcType": "PA_ENCODER"}

REFUSED = [
    ("linear", {}, "case-sensitive"),
    ("Conv2d", {}, "no operation type"),
    ("Linear", {"hasBias": 0}, "true or false"),
    ("Linear", {"enAccum": True}, "hasBias false"),
    ("Linear", {"outDataType": "ACL_FLOAT"}, "outDataType"),
    ("Linear", {"outDataType": "ACL_HALF"}, "would be read as ACL_DT_UNDEFINED"),
    ("RmsNorm", {}, "layerType"),
    ("RmsNorm", {"layerType": 1}, "layerType"),
    ("RmsNorm", {**RMS, "normParam": {"epsilon": 0}}, "2e-38"),
    ("RmsNorm", {**RMS, "postNormParam": {"epsilon": 1e-39}}, "postNormParam.epsilon"),
    ("RmsNorm", {**RMS, "normParam": {"epsilon": "1e-6"}}, "a number"),
    ("RmsNorm", {**RMS, "normParam": {"rstd": True, "modelType": "GEMMA_MODEL"}}, "exclude each other"),
    ("RmsNorm", {**RMS, "normParam": {"modelType": "GEMMA"}}, "modelType"),
    ("LayerNorm", {"layerType": "LAYER_NORM_UNDEFINED"}, "layerType"),
    ("LayerNorm", {"layerType": "LAYER_NORM_NORM", "normParam": {"epsilon": 0}}, "2e-38"),
    ("Split", {"splitNum": 4}, "2 or 3"),
    ("Split", {"splitDim": -1, "splitSizes": [1, 1]}, "negative"),
    ("Split", {"splitSizes": [1, 1, 1]}, "entries"),
    ("Split", {"splitSizes": [0, 2]}, "at least 1"),
    ("Gather", {"axis": -1}, "negative"),
    ("Gather", {"batchDims": 1}, "batchDims <= axis"),
    ("Repeat", {"multiples": [1, 0]}, "above 0"),
    ("AsStrided", {"size": [2], "stride": [1]}, "offset"),
    ("AsStrided", {"size": [2], "stride": [-1], "offset": [1]}, "negative"),
    ("AsStrided", {"size": [2, 2], "stride": [1], "offset": [0]}, "same length"),
    ("Fill", {"value": 1, "outDim": [2]}, "list"),
    ("Fill", {"value": [1]}, "outDim"),
    ("Sort", {"num": [0]}, "1 or more"),
    ("Elewise", {"elewiseType": "ELEWISE_EXP"}, "elewiseType"),
    ("Elewise", {"elewiseType": "ELEWISE_DYNAMIC_QUANT", "quantParam": {"asymmetric": True}}, "asymmetric"),
    ("Activation", {"activationType": "ACTIVATION_MAX"}, "activationType"),
    ("Activation", {"activationType": "ACTIVATION_RELU", "dim": 1}, "dim must be -1"),
    ("Activation", {"activationType": "ACTIVATION_GELU", "geluMode": "ERF"}, "geluMode"),
    ("Softmax", {}, "axes"),
    ("Rope", {"cosFormat": 2}, "cosFormat"),
    ("SelfAttention", {"calcType": "PA_ENCODER"}, "headNum"),
    ("SelfAttention", {**PREFILL, "kvHeadNum": 3}, "divide"),
    ("SelfAttention", {**PREFILL, "isTriuMask": 1}, "needs a maskType"),
    ("SelfAttention", {**PREFILL, "maskType": "MASK_TYPE_CAUSAL_MASK"}, "would be read as MASK_TYPE_UNDEFINED"),
    ("SelfAttention", {**PREFILL, "maskType": 1}, "would be read as"),
    ("SelfAttention", {**PREFILL, "kvcacheCfg": "K_BYPASS_V_BYPASS"}, "PA_ENCODER"),
    ("PagedAttention", {"headNum": 2, "calcType": "CALC_TYPE_SPEC"}, "needs MASK_TYPE_NORM"),
    ("PagedAttention", {"headNum": 2, "mlaVHeadSize": 512}, "kvHeadNum 1"),
    ("PagedAttention", {"headNum": 1, "mlaVHeadSize": 577}, "0 to 576"),
    ("PagedAttention", {"headNum": 1, "mlaVHeadSize": 8, "maskType": "MASK_TYPE_ALIBI"}, "does not go with"),
]

NOT_COVERED = [
    ("AllToAll", {}),
    ("Matmul", {}),
    ("W4A8MatMul", {}),
    ("RmsNorm", {"layerType": "RMS_NORM_PRENORM", "preNormParam": {"quantType": "QUANT_INT8"}}),
    ("Elewise", {"elewiseType": "ELEWISE_QUANT"}),
    ("SelfAttention", {"headNum": 2}),
    ("SelfAttention", {**PREFILL, "inputLayout": "TYPE_BNSD"}),
    ("SelfAttention", {**PREFILL, "mlaVHeadSize": 512}),
    ("ReshapeAndCache", {"compressType": "COMPRESS_TYPE_KVHEAD"}),
]


@pytest.mark.parametrize(("op_type", "params", "rule"), REFUSED)
def test_refused_parameters(make_op, op_type, params, rule):
    with pytest.raises(AtbRefusalError, match=f"^{op_type} 'node': .*{rule}"):
        make_op(op_type, **params)


@pytest.mark.parametrize(("op_type", "params"), NOT_COVERED)
def test_what_is_not_simulated_is_not_a_refusal(make_op, op_type, params):
    with pytest.raises(NotSimulatedError, match=f"{op_type}.*not simulated") as caught:
        make_op(op_type, **params)
    assert not isinstance(caught.value, AtbRefusalError)


@pytest.mark.parametrize("text", ["", "{", "[]", "null", '{"a": NaN}', '{"a": 1e999}', "{}" + " " * 199_999])
def test_bad_json(atb, text):
    with pytest.raises(RuntimeError, match="op_param"):
        atb.BaseOperation("Linear", text, "node")


def test_every_registered_type_is_listed_once():
    assert len(SIMULATED) + len(NOT_SIMULATED) == len({*SIMULATED, *NOT_SIMULATED}) == 76


def test_unknown_keys_are_ignored_and_floats_truncated(make_op, recwarn):
    assert make_op("Split", splitNum=3.9, colour="red").output_names == ["out0", "out1", "out2"]
    assert not recwarn


@pytest.mark.parametrize(
    ("op_type", "params", "home"),
    [
        ("RmsNorm", {**RMS, "epsilon": 0}, "normParam.epsilon"),
        ("Elewise", {"elewiseType": "ELEWISE_MULS", "varAttr": 2}, "mulsParam.varAttr"),
        ("ReshapeAndCache", {"kvcacheCfg": "K_CACHE_V_BYPASS"}, "kvCacheCfg"),
    ],
)
def test_misplaced_keys_warn(make_op, op_type, params, home):
    with pytest.warns(AtbWarning, match=home):
        make_op(op_type, **params)
