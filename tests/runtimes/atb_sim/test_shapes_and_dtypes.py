"""Accept and refuse tables for single operations. `run_case` in conftest.py explains the notation."""

import pytest

from graphc.runtimes.atb_sim import AtbRefusalError, AtbUncheckedError

NO_BIAS = {"hasBias": False}
RMS = {"layerType": "RMS_NORM_NORM"}
NORM = {"layerType": "LAYER_NORM_NORM"}
PREFILL = {"headNum": 2, "calcType": "PA_ENCODER"}
MASKED = {**PREFILL, "maskType": "MASK_TYPE_NORM"}
COMPRESSED = {**PREFILL, "maskType": "MASK_TYPE_NORM_COMPRESS"}
QKV = "f16:5x2x8 f16:5x2x8 f16:5x2x8"
DECODE = {"headNum": 2}
SEVERAL = {**DECODE, "calcType": "CALC_TYPE_SPEC", "maskType": "MASK_TYPE_SPEC"}
LATENT = {**DECODE, "kvHeadNum": 1, "mlaVHeadSize": 512}
PAGED = "f16:1x2x8 f16:3x16x2x8 f16:3x16x2x8"
CACHES = "f16:2x1x8 f16:2x1x4 f16:2x3x1x8 f16:2x3x1x4"
TABLES = "f16:2x16 f16:2x16 i32:1"


def elewise(name, **params):
    return "Elewise", {"elewiseType": f"ELEWISE_{name}", **params}


def activation(name):
    return "Activation", {"activationType": f"ACTIVATION_{name}"}


def paged(block_size, key_size, value_size):
    return f"f16:1x2x{key_size} f16:1x{block_size}x2x{key_size} f16:1x{block_size}x2x{value_size} i32:1x1 i32:1=1*"


# An operation, a signature with {t} for the dtype, and exactly the dtypes it takes.
DTYPE_MATRIX = [
    ("Linear", {}, "{t}:2x3 {t}:4x3 {t}:4 -> {t}:2x4", "f16 bf16"),
    ("Linear", NO_BIAS, "{t}:2x3 {t}:4x3 -> {t}:2x4", "f16 bf16 f32"),
    ("RmsNorm", RMS, "{t}:2x16 {t}:16 -> {t}:2x16", "f16 bf16"),
    ("RmsNorm", {**RMS, "normParam": {"rstd": True}}, "{t}:2x16 {t}:16 -> {t}:2x16 f32:2x1", "f32"),
    ("RmsNorm", {**RMS, "normParam": {"precisionMode": "HIGH_PERFORMANCE_MODE"}}, "{t}:16 {t}:16 -> {t}:16", "f16"),
    ("LayerNorm", NORM, "{t}:5 {t}:5 {t}:5 -> {t}:5", "f16 bf16 f32"),
    ("LayerNorm", {"layerType": "LAYER_NORM_PRENORM"}, "{t}:16 " * 4 + "-> {t}:16 {t}:16", "f16 bf16"),
    ("LayerNorm", {"layerType": "LAYER_NORM_POSTNORM"}, "{t}:16 " * 4 + "-> {t}:16", "f16"),
    ("Rope", {}, "{t}:2x16 " * 4 + "i32:1 -> {t}:2x16 {t}:2x16", "f16 bf16"),
    ("SelfAttention", PREFILL, "{t}:1x2x3 " * 3 + "i32:1=1* -> {t}:1x2x3", "f16 bf16"),
    ("PagedAttention", DECODE, "{t}:1x2x3 " + "{t}:1x16x2x3 " * 2 + "i32:1x1 i32:1=1* -> {t}:1x2x3", "f16 bf16"),
    ("ReshapeAndCache", {}, "{t}:1x1x3 " * 2 + "{t}:1x2x1x3 " * 2 + "i32:1 -> @2 @3", "f16 bf16 i8"),
    ("Softmax", {"axes": [-1]}, "{t}:3 -> {t}:3", "f16 bf16 f32"),
    ("Split", {}, "{t}:4 -> {t}:2 {t}:2", "f16 bf16 i64"),
    ("Split", {"splitNum": 3}, "{t}:3 -> {t}:1 {t}:1 {t}:1", "f16 bf16"),
    ("Concat", {}, "{t}:1 {t}:2 -> {t}:3", "f16 bf16"),
    ("Repeat", {"multiples": [2]}, "{t}:2 -> {t}:4", "f16 bf16"),
    ("Slice", {"offsets": [1], "size": [-1]}, "{t}:3 -> {t}:2", "f16 bf16 f32 i8 bool i32"),
    ("Transpose", {"perm": [1, 0]}, "{t}:2x3 -> {t}:3x2", "f16 bf16 i8 i32 i64"),
    ("Gather", {}, "{t}:3x2 i32:4 -> {t}:4x2", "f16 bf16 f32 i32 i64"),
    ("Gather", {}, "f16:3x2 {t}:4 -> f16:4x2", "i32 i64"),
    ("Reduce", {"reduceType": "REDUCE_SUM", "axis": [0]}, "{t}:2x3 -> {t}:3", "f16 bf16"),
    ("Reduce", {"reduceType": "REDUCE_MAX", "axis": [0]}, "{t}:2x3 -> {t}:3", "bf16 i32"),
    ("Reduce", {"reduceType": "REDUCE_MIN", "axis": [0]}, "{t}:2x3 -> {t}:3", "bf16 i32"),
    ("Sort", {"num": [2]}, "{t}:3 -> {t}:2 i32:2", "f16 bf16 f32"),
    ("Where", {}, "i8:2 {t}:2 {t}:2 -> {t}:2", "f16"),
    ("Where", {}, "{t}:2 f16:2 f16:2 -> f16:2", "i8"),
    ("Fill", {"value": [1], "outDim": [2]}, "-> {t}:2", "f16"),
    ("Fill", {"value": [1], "withMask": True}, "{t}:2 bool:2 -> {t}:2", "f16 bf16 i32"),
    ("Fill", {"value": [1], "withMask": True}, "f16:2 {t}:2 -> f16:2", "bool i8"),
    ("AsStrided", {"size": [2], "stride": [2], "offset": [0]}, "{t}:3 -> {t}:2", "f16 i64"),
    ("Pad", {}, "{t}:3x2 i32:1x3 i32:1x1=3 i64:1x3 -> {t}:1x2", "f16"),
    (*elewise("ADD"), "{t}:2 {t}:2 -> {t}:2", "f16 bf16 f32 i32 i64"),
    (*elewise("SUB"), "{t}:2 {t}:2 -> {t}:2", "f16 bf16 i64"),
    (*elewise("MUL"), "{t}:2 {t}:2 -> {t}:2", "f16 bf16"),
    (*elewise("REALDIV"), "{t}:2 {t}:2 -> {t}:2", "f16 bf16 f32"),
    *((*elewise(name), "{t}:2 -> {t}:2", "f16 bf16 f32") for name in ("MULS", "COS", "SIN")),
    *((*elewise(name), "{t}:2 -> {t}:2", "f16 bf16") for name in ("NEG", "TANH")),
    *((*elewise(name), "{t}:2 {t}:2 -> i8:2", "f16 bf16 f32 i64") for name in ("LESS", "GREATER")),
    (*elewise("EQUAL"), "{t}:2 {t}:2 -> i8:2", "f16 bf16 f32"),
    *((*elewise(name), "{t}:2 {t}:2 -> {t}:2", "i8") for name in ("LOGICAL_AND", "LOGICAL_OR")),
    (*elewise("LOGICAL_NOT"), "{t}:2 -> {t}:2", "i8"),
    (*elewise("CAST", outTensorType="ACL_FLOAT"), "{t}:2 -> f32:2", "f16 bf16"),
    (*elewise("CAST", outTensorType="ACL_BF16"), "{t}:2 -> bf16:2", "f32"),
    (*elewise("CAST", outTensorType="ACL_INT32"), "{t}:2 -> i32:2", "i64"),
    (*elewise("CAST"), "{t}:2 -> f16:2", "f32"),
    (*activation("RELU"), "{t}:2 -> {t}:2", "bf16 f32"),
    *((*activation(name), "{t}:2 -> {t}:2", "f16 bf16 f32") for name in ("GELU", "LOG")),
    *((*activation(name), "{t}:2 -> {t}:2", "f16 bf16") for name in ("FAST_GELU", "SWISH", "SIGMOID")),
    (*activation("SWIGLU_FORWARD"), "{t}:4 -> {t}:2", "f16 bf16 f32"),
    (*activation("SWIGLU_BACKWARD"), "{t}:2 {t}:4 -> {t}:4", "f16 bf16 f32"),
]

ACCEPTED = [
    ("Linear", {}, "bf16:2x5x3 bf16:7x3 f32:1x7 -> bf16:2x5x7"),
    ("Linear", {"transposeA": True, "transposeB": False}, "f16:2x3x5 f16:2x3x7 f16:2x7 -> f16:2x5x7"),
    ("Linear", {**NO_BIAS, "transposeA": True}, "f16:1x3x5 f16:7x3 -> f16:1x5x7"),
    ("Linear", {**NO_BIAS, "enAccum": True}, "f16:5x3 f16:7x3 f32:5x7 -> @2"),
    ("RmsNorm", RMS, "f16:2x3x16 f16:1x1x16 -> @0"),
    ("RmsNorm", {**RMS, "normParam": {"rstd": True}}, "f32:2x8 f32:8 -> f32:2x8 f32:2x1"),
    ("LayerNorm", {**NORM, "normParam": {"beginNormAxis": -2}}, "f16:2x3x5 f16:3x5 f16:3x5 -> f16:2x3x5"),
    ("Split", {"splitDim": -1}, "f16:3x4 -> f16:3x2 f16:3x2"),
    ("Repeat", {"multiples": [2, 2, 2, 2]}, "f16:2x2x2x2 -> f16:4x4x4x4"),
    ("Where", {}, "i8:1 f16:2x1 f16:3 -> f16:2x3"),
    (*elewise("ADD"), "f16:2x1 f16:3 -> f16:2x3"),
    ("Rope", {"rotaryCoeff": 16}, "f16:1x2x4x16 f16:1x2x2x16 f32:9x16 f32:9x16 i32:7 -> f16:1x2x4x16 f16:1x2x2x16"),
    ("SelfAttention", {**PREFILL, "kvHeadNum": 1}, "f16:5x16 f16:5x8 f16:5x3 i32:2=2,3* -> f16:5x6"),
    ("SelfAttention", PREFILL, "f16:1x2x1024 f16:1x2x1024 f16:1x2x8 i32:1=1* -> f16:1x2x8"),
    ("SelfAttention", MASKED, f"{QKV} f16:2x3x3 i32:2=2,3* -> f16:5x2x8"),
    ("SelfAttention", COMPRESSED, f"{QKV} f16:128x128 i32:1=5* -> f16:5x2x8"),
    ("ReshapeAndCache", {}, f"{CACHES} i32:2=5,5 -> @2 @3"),
    ("ReshapeAndCache", {"kvCacheCfg": "K_CACHE_V_BYPASS"}, "f16:2x1x8 f16:2x3x1x8 i32:2=-1,-1 -> @1"),
    ("PagedAttention", DECODE, f"{PAGED} i32:1x2=2,99 i32:1=16* -> f16:1x2x8"),
    ("PagedAttention", DECODE, paged(128, 128, 128) + " -> f16:1x2x128"),
    ("PagedAttention", DECODE, paged(256, 256, 256) + " -> f16:1x2x256"),
    ("PagedAttention", DECODE, paged(128, 576, 512) + " -> f16:1x2x512"),
    ("PagedAttention", LATENT, "f16:1x2x576 f16:1x128x1x576 i32:1x1 i32:1=1* -> f16:1x2x512"),
    ("PagedAttention", SEVERAL, paged(64, 256, 256) + " f16:1x1 i32:1=1* -> f16:1x2x256"),
]

REFUSED = [
    ("Linear", NO_BIAS, "f16:3 f16:4x3", "rank 2 or 3"),
    ("Linear", NO_BIAS, "f16:1x1x2x3 f16:4x3", "rank 2 or 3"),
    ("Linear", NO_BIAS, "f16:2x3 f16:1x4x3", "rank-3 weight"),
    ("Linear", NO_BIAS, "f16:2x2x3 f16:1x4x3", "same batch"),
    ("Linear", NO_BIAS, "f16:2x3 f16:3x4", "agree on k"),
    ("Linear", NO_BIAS, "f16:2x3 bf16:4x3", "same dtype"),
    ("Linear", NO_BIAS, "f32:1x2x3 f32:4x3", "float32 needs"),
    ("Linear", NO_BIAS, "f16:2x3 f16:4x3 -> f16:4x2", r"must be float16 \[2, 4\]"),
    ("Linear", {**NO_BIAS, "transposeA": True}, "f16:2x3x5 f16:7x3", "batch size must be 1"),
    ("Linear", {}, "f16:2x3 f16:4x3 f16:2x4", "bias must have shape"),
    ("Linear", {}, "f16:2x3 f16:4x3", "input 'in2' is missing"),
    ("Linear", {**NO_BIAS, "enAccum": True}, "f16:5x3 f16:7x3 f16:5x7", "accumulator"),
    ("RmsNorm", RMS, "f16:2x24 f16:24", "multiple of 16"),
    ("RmsNorm", RMS, "f16:2x16 f16:2x16", "gamma"),
    ("RmsNorm", {"layerType": "RMS_NORM_POSTNORM"}, "f16:2x16 f16:16 f16:16", "residual"),
    ("LayerNorm", NORM, "f16:2x5 f16:5 f16:5", "beginNormAxis"),
    ("LayerNorm", NORM, "f16:5 f16:5 f16:4", "last dimensions"),
    ("LayerNorm", {"layerType": "LAYER_NORM_POSTNORM"}, "f16:8 f16:8 f16:8 f16:8", "multiple of 16"),
    ("Split", {}, "f16:3", "divide"),
    ("Split", {"splitDim": 1}, "f16:4", "not an axis"),
    ("Split", {"splitSizes": [1, 2]}, "f16:4", "sum"),
    ("Concat", {}, "f16:2x3 f16:2x1", "every axis but 0"),
    ("Concat", {}, "f16:2x3 f16:3", "same rank"),
    ("Slice", {"offsets": [0], "size": [1]}, "f16:2x2", "one entry per axis"),
    ("Slice", {"offsets": [1], "size": [3]}, "f16:3", "not clamped"),
    ("Slice", {"offsets": [-4], "size": [1]}, "f16:3", "beyond"),
    ("Slice", {"offsets": [0], "size": [-2]}, "f16:3", "size"),
    ("Transpose", {"perm": [-1, 0]}, "f16:2x2", "permutation"),
    ("Gather", {"axis": 1}, "f16:3 i32:1", "not an axis"),
    ("Gather", {"axis": 1, "batchDims": 1}, "f16:2x3 i32:3x1", "batchDims"),
    ("Gather", {}, "f16:1x1x1x1x1 i32:1x1x1x1x1", "rank 1 to 8"),
    ("Repeat", {"multiples": [2]}, "f16:2x2", "entries"),
    ("Repeat", {"multiples": [2, 2, 2, 2, 1]}, "f16:2x2x2x2x2", "at most 8"),
    ("Repeat", {"multiples": [2**40]}, "f16:1", "256 GiB"),
    ("AsStrided", {"size": [2], "stride": [2], "offset": [1]}, "f16:3", "farthest"),
    ("Fill", {"value": [1], "withMask": True}, "f16:1 i8:2", "without enlarging"),
    ("Where", {}, "i8:2 f16:2 f16:1", "without enlarging"),
    ("Sort", {"num": [4]}, "f16:3", "last dimension"),
    (*elewise("ADD"), "f16:2 f16:3", "broadcast"),
    (*elewise("ADD"), "f16:2 f32:2", "same dtype"),
    (*elewise("NEG"), "f16:", "a scalar has shape"),
    (*elewise("NEG"), "f16:0x2", "above 0"),
    (*activation("SWIGLU_FORWARD"), "f16:3", "even"),
    ("Softmax", {"axes": [-2]}, "f16:2x2", "-1 to 1"),
    ("Softmax", {"axes": [0, 2]}, "f16:2x2x2", "consecutive"),
    ("Reduce", {"reduceType": "REDUCE_MEAN", "axis": [0]}, "f16:2x2", "reduceType"),
    ("Reduce", {"reduceType": "REDUCE_SUM", "axis": [-1]}, "f16:2x2", "negatives"),
    ("Reduce", {"reduceType": "REDUCE_SUM", "axis": [0, 1]}, "f16:2x2", "rank 0"),
    ("Rope", {}, f"f16:2x1x16 f16:2x1x16 {TABLES}", "rank 2 or 4"),
    ("Rope", {}, f"f16:2x16 f16:2x32 {TABLES}", "multiple of k's"),
    ("Rope", {}, f"f16:2x16 f16:1x16 {TABLES}", "token count"),
    ("Rope", {}, "f16:2x16 f16:2x16 f16:2x8 f16:2x8 i32:1", "16 to 4096"),
    ("Rope", {}, "f16:2x24 f16:2x24 f16:2x24 f16:2x24 i32:1", "multiples of 16"),
    ("Rope", {}, "bf16:2x16 bf16:2x16 f32:2x16 f32:2x16 i32:1", "cos must be bfloat16"),
    ("Rope", {"rotaryCoeff": 8}, f"f16:2x16 f16:2x16 {TABLES}", "rotaryCoeff"),
    ("SelfAttention", PREFILL, f"{QKV} i32:1=5", "host copy"),
    ("SelfAttention", PREFILL, f"{QKV} i64:1=5*", "int32"),
    ("SelfAttention", PREFILL, "f16:1x5x2x8 " * 3 + "i32:1=5*", "rank 2 or 3"),
    ("SelfAttention", PREFILL, "f16:5x16 f16:5x2x8 f16:5x2x8 i32:1=5*", "same rank"),
    ("SelfAttention", PREFILL, "f16:1x2x577 " * 3 + "i32:1=1*", "576"),
    ("SelfAttention", MASKED, f"{QKV} f16:4x4 i32:1=5*", "longest"),
    ("SelfAttention", MASKED, f"{QKV} f16:1x1x5x5 i32:1=5*", "rank 2 or 3"),
    ("SelfAttention", MASKED, f"{QKV} f32:5x5 i32:1=5*", "same dtype"),
    ("SelfAttention", COMPRESSED, f"{QKV} f16:5x5 i32:1=5*", "128, 128"),
    ("SelfAttention", COMPRESSED, "f16:129x2x1 " * 3 + "f16:128x128 i32:1=129*", "isTriuMask 1"),
    ("ReshapeAndCache", {}, f"{CACHES} i64:2", "int32"),
    ("ReshapeAndCache", {}, f"{CACHES} i32:3", "one row per slot"),
    ("PagedAttention", DECODE, f"{PAGED} i32:1x1 i32:1=1", "host copy"),
    ("PagedAttention", {"headNum": 4}, f"{PAGED} i32:1x1 i32:1=1*", "headNum"),
    ("PagedAttention", {**DECODE, "kvHeadNum": 1}, f"{PAGED} i32:1x1 i32:1=1*", "kvHeadNum"),
    ("PagedAttention", {**DECODE, "maskType": "MASK_TYPE_NORM"}, f"{PAGED} i32:1x1 i32:1=9* f16:1x8", "longest"),
    ("PagedAttention", DECODE, paged(8, 8, 8), "multiple of 16"),
    ("PagedAttention", DECODE, paged(144, 128, 128), "16384"),
    ("PagedAttention", DECODE, paged(80, 256, 256), "multiple of 128"),
    ("PagedAttention", DECODE, paged(256, 512, 512), "at most 128"),
    ("PagedAttention", LATENT, "f16:1x2x576 f16:1x256x1x576 i32:1x1 i32:1=1*", "at most 128"),
    ("PagedAttention", LATENT, "f16:1x2x64 f16:1x16x1x64 i32:1x1 i32:1=1*", "more than the head size"),
    ("PagedAttention", SEVERAL, paged(16, 8, 6) + " f16:1x1 i32:1=1*", "equal head sizes"),
    ("PagedAttention", SEVERAL, paged(16, 272, 272) + " f16:1x1 i32:1=1*", "at most 256"),
    ("PagedAttention", SEVERAL, paged(128, 256, 256) + " f16:1x1 i32:1=1*", "16384"),
]

SILENTLY_WRONG = [
    ("Gather", {}, "f16:3 i64:1=3 -> f16:1", "indices"),
    ("Gather", {}, "f16:3 i64:1=-1 -> f16:1", "indices"),
    ("Linear", NO_BIAS, "f16:2x2 f16:2x2 -> @0", "in place"),
    ("Pad", {}, "f16:3x2 i32:1x3 i32:1x1=4 i64:1x4 -> f16:1x2", "must fit"),
    ("Rope", {}, f"f16:3x16 f16:3x16 {TABLES}", "a row for each"),
    ("Rope", {"cosFormat": 1}, f"f16:2x16 f16:2x16 {TABLES}=1 -> f16:2x16 f16:2x16", "sum to"),
    ("SelfAttention", PREFILL, f"{QKV} i32:2=2,2*", "sum to"),
    ("SelfAttention", {**PREFILL, "headNum": 4}, f"{QKV} i32:1=5*", "headNum"),
    ("SelfAttention", PREFILL, "f16:5x2x4 f16:5x2x8 f16:5x2x8 i32:1=5*", "same head size"),
    ("SelfAttention", MASKED, f"{QKV} f16:5x6 i32:1=5*", "square"),
    ("SelfAttention", {**MASKED, "isTriuMask": 1}, f"{QKV} f16:5x5 i32:1=5* -> f16:5x2x8", "causal"),
    ("ReshapeAndCache", {}, f"{CACHES} i32:2=0,6 -> @2 @3", "beyond the cache"),
    ("PagedAttention", DECODE, f"{PAGED} i32:1x1=3 i32:1=1* -> f16:1x2x8", "block ids"),
    ("PagedAttention", DECODE, f"{PAGED} i32:1x1 i32:1=17*", "maxBlocks"),
    ("PagedAttention", {**DECODE, "maskType": "MASK_TYPE_NORM"}, f"{PAGED} i32:1x1 i32:1=2* f16:1x2x2", "one row"),
    ("PagedAttention", SEVERAL, f"{PAGED} i32:1x1 i32:1=0* f16:1x2 i32:1=1*", "counts the new tokens"),
    (
        "PagedAttention",
        SEVERAL,
        "bf16:2x2x8 " + "bf16:1x16x2x8 " * 2 + "i32:1x1 i32:1=2* bf16:2x2=0,1,0,0 i32:1=2* -> bf16:2x2x8",
        "must block them",
    ),
    ("SelfAttention", {**MASKED, "isTriuMask": 1}, "f16:129x2x192 " * 3 + "f16:128x128 i32:1=129*", "full mask"),
]


@pytest.mark.parametrize(("op_type", "params", "signature", "allowed"), DTYPE_MATRIX)
def test_dtype_matrix(run_case, op_type, params, signature, allowed):
    accepted = set()
    for dtype in ("f16", "bf16", "f32", "f64", "i8", "i32", "i64", "bool"):
        try:
            run_case(op_type, params, signature.format(t=dtype))
        except AtbRefusalError:
            continue
        accepted.add(dtype)
    assert accepted == set(allowed.split())


@pytest.mark.parametrize(("op_type", "params", "signature"), ACCEPTED)
def test_accepted(run_case, op_type, params, signature):
    results = run_case(op_type, params, signature)
    assert results and all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize(("op_type", "params", "signature", "rule"), REFUSED)
def test_refused(run_case, op_type, params, signature, rule):
    with pytest.raises(AtbRefusalError, match=f"^{op_type} 'node': ATB refuses this: .*{rule}"):
        run_case(op_type, params, signature)


@pytest.mark.parametrize(("op_type", "params", "signature", "rule"), SILENTLY_WRONG)
def test_what_atb_leaves_unchecked_is_refused(run_case, op_type, params, signature, rule):
    with pytest.raises(AtbUncheckedError, match=f"^{op_type} 'node': .*{rule}"):
        run_case(op_type, params, signature)
