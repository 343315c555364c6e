"""The param classes and enums of `torch_atb`. The fields are in the order of each constructor's arguments."""

from typing import Any

from .structs import enum, struct

_INTS, _FLOATS = [0], [0.0]

ENUMS = _Dtype, _Activation, _Quant, _DynamicQuant, _Layout, _CommMode, _Format = (
    enum(
        "AclDataType",
        "DT_UNDEFINED FLOAT FLOAT16 BF16 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 DOUBLE BOOL COMPLEX64 "
        "COMPLEX128 COMPLEX32? STRING? INT4? UINT1?",
        "ACL_",
    ),
    enum(
        "ActivationType",
        "UNDEFINED RELU GELU FAST_GELU SWISH LOG SIGMOID SWIGLU_FORWARD SWIGLU_BACKWARD FASTER_GELU_FORWARD? MAX",
        "ACTIVATION_",
    ),
    enum("QuantType", "UNQUANT INT4 INT8 INT16 FLOAT8 FLOAT16", "QUANT_"),
    enum("DynamicQuantType", "UNDEFINED SYMMETRIC ASYMMETRIC", "DYNAMIC_QUANT_"),
    enum("InputLayout", "BSND BNSD", "TYPE_"),
    enum("CommMode", "MULTI_PROCESS MULTI_THREAD? UNDEFINED?", "COMM_"),
    enum("AclFormat", "UNDEFINED NCHW NHWC ND NC1HWC0 FRACTAL_Z HWCN NDHWC FRACTAL_NZ NCDHW NDC1HWC0", "ACL_FORMAT_"),
)
_NO_DTYPE, _FLOAT, _STATIC = _Dtype.ACL_DT_UNDEFINED, _Quant.QUANT_UNQUANT, _DynamicQuant.DYNAMIC_QUANT_UNDEFINED

_NORM = {"quant_type": _FLOAT, "epsilon": 1e-5}
_NORM_FORMS = "UNDEFINED NORM PRENORM POSTNORM"
_RANKS = {"rank": 0, "rank_size": 0, "rank_root": 0}
_MEETING: dict[str, Any] = {
    "backend": "hccl",
    "hccl_comm": None,
    "comm_mode": _CommMode.COMM_MULTI_PROCESS,
    "rank_table_file": "",
}
_REDUCE_QUANT = enum("QuantType", "UNQUANT UNDEFINED PER_TENSOR PER_CHANNEL MAX", "QUANT_TYPE_")
_ATTENTION_QUANT = "QUANT_UNQUANT DEQUANT_FUSION QUANT_QKV_OFFLINE QUANT_QKV_ONLINE"
_SCALES, _COMPRESSIONS = "TOR LOGN MAX?", "UNDEFINED KVHEAD KVHEAD_ROPE?"

PARAMS = (
    struct(
        "LinearParam",
        transpose_a=False,
        transpose_b=True,
        has_bias=True,
        out_data_type=_NO_DTYPE,
        en_accum=False,
        matmul_type=enum("MatmulType", "UNDEFINED EIN_SUM?", "MATMUL_"),
        quant_mode=enum("QuantMode", "QUANT_UNDEFINED PER_CHANNEL PER_TOKEN"),
    ),
    struct(
        "ElewiseParam",
        elewise_type=enum(
            "ElewiseType",
            "UNDEFINED CAST MULS COS SIN NEG TANH LOGICAL_NOT ADD SUB MUL REALDIV LOGICAL_AND LOGICAL_OR LESS GREATER "
            "EQUAL QUANT QUANT_PER_CHANNEL DEQUANT_PER_CHANNEL DYNAMIC_QUANT",
            "ELEWISE_",
        ),
        quant_param=struct("QuantParam", input_scale=1.0, asymmetric=False, input_offset=0),
        muls_param=struct("MulsParam", var_attr=0.0),
        out_tensor_type=_NO_DTYPE,
    ),
    struct(
        "ActivationParam",
        activation_type=_Activation.ACTIVATION_UNDEFINED,
        scale=1.0,
        dim=-1,
        gelu_mode=enum("GeLUMode", "TANH_MODE NONE_MODE"),
    ),
    struct(
        "RmsNormParam",
        _Precision := enum("PrecisionMode", "HIGH_PRECISION_MODE HIGH_PERFORMANCE_MODE"),
        _Model := enum("ModelType", "LLAMA_MODEL GEMMA_MODEL"),
        layer_type=enum("RmsNormType", _NORM_FORMS, "RMS_NORM_"),
        norm_param=struct(
            "NormParam",
            **_NORM,
            layer_norm_eps=1e-5,
            rstd=False,
            precision_mode=_Precision.HIGH_PRECISION_MODE,
            model_type=_Model.LLAMA_MODEL,
            dynamic_quant_type=_STATIC,
        ),
        pre_norm_param=struct("PreNormParam", **_NORM, has_bias=False),
        post_norm_param=struct("PostNormParam", **_NORM, has_bias=False),
    ),
    struct(
        "LayerNormParam",
        layer_type=enum("LayerNormType", f"{_NORM_FORMS} MAX", "LAYER_NORM_"),
        norm_param=struct("NormParam", **_NORM, begin_norm_axis=0, begin_params_axis=0, dynamic_quant_type=_STATIC),
        pre_norm_param=struct("PreNormParam", **_NORM, op_mode=0, zoom_scale_value=1.0),
        post_norm_param=struct("PostNormParam", **_NORM, op_mode=0, zoom_scale_value=1.0),
    ),
    struct("SoftmaxParam", axes=_INTS),
    struct("GatherParam", axis=0, batch_dims=0),
    struct("SplitParam", split_dim=0, split_num=2, split_sizes=_INTS),
    struct("ConcatParam", concat_dim=0),
    struct("SliceParam", offsets=_INTS, size=_INTS),
    struct("TransposeParam", perm=_INTS),
    struct("FillParam", with_mask=True, value=_FLOATS, out_dim=_INTS),
    struct("AsStridedParam", size=_INTS, stride=_INTS, offset=_INTS),
    struct("RopeParam", rotary_coeff=4, cos_format=0),
    struct(
        "ReshapeAndCacheParam",
        _REDUCE_QUANT,  # ATB hangs AllReduce's enum on this class
        compress_type=enum("CompressType", _COMPRESSIONS, "COMPRESS_TYPE_"),
        kv_cache_cfg=enum("KvCacheCfg", "K_CACHE_V_CACHE K_CACHE_V_BYPASS"),
    ),
    struct(
        "SelfAttentionParam",
        quant_type=enum("QuantType", _ATTENTION_QUANT, "TYPE_"),
        out_data_type=_NO_DTYPE,
        head_num=0,
        kv_head_num=0,
        q_scale=1.0,
        qk_scale=1.0,
        batch_run_status_enable=False,
        is_triu_mask=0,
        calc_type=enum("CalcType", "UNDEFINED ENCODER DECODER PA_ENCODER PREFIX_ENCODER?"),
        kernel_type=enum("KernelType", "DEFAULT HIGH_PRECISION", "KERNELTYPE_"),
        clamp_type=enum("ClampType", "UNDEFINED MIN_MAX", "CLAMP_TYPE_"),
        clamp_min=0.0,
        clamp_max=0.0,
        mask_type=enum(
            "MaskType",
            "UNDEFINED NORM ALIBI NORM_COMPRESS ALIBI_COMPRESS ALIBI_COMPRESS_SQRT ALIBI_COMPRESS_LEFT_ALIGN? "
            "SLIDING_WINDOW_NORM? SLIDING_WINDOW_COMPRESS?",
            "MASK_TYPE_",
        ),
        kvcache_cfg=enum("KvCacheCfg", "K_CACHE_V_CACHE K_BYPASS_V_BYPASS"),
        scale_type=enum("ScaleType", _SCALES, "SCALE_TYPE_"),
        input_layout=_Layout.TYPE_BSND,
        mla_v_head_size=0,
        cache_type=enum("CacheType", "NORM SWA?", "CACHE_TYPE_"),
        window_size=0,
    ),
    struct(
        "PagedAttentionParam",
        head_num=0,
        qk_scale=1.0,
        kv_head_num=0,
        mask_type=enum("MaskType", "UNDEFINED MASK_TYPE_NORM MASK_TYPE_ALIBI MASK_TYPE_SPEC"),
        batch_run_status_enable=False,
        quant_type=enum("QuantType", _ATTENTION_QUANT, "TYPE_"),
        out_data_type=_NO_DTYPE,
        has_quant_offset=False,
        compress_type=enum("CompressType", f"{_COMPRESSIONS} MAX?", "COMPRESS_TYPE_"),
        calc_type=enum("CalcType", "UNDEFINED SPEC", "CALC_TYPE_"),
        scale_type=enum("ScaleType", _SCALES, "SCALE_TYPE_"),
        input_layout=_Layout.TYPE_BSND,
    ),
    struct(
        "AllReduceParam",
        **_RANKS,
        all_reduce_type="sum",
        **_MEETING,
        comm_domain="",
        quant_type=_REDUCE_QUANT.QUANT_TYPE_UNQUANT,
        out_data_type=_NO_DTYPE,
    ),
    struct("AllGatherParam", **_RANKS, **_MEETING, comm_domain=""),
    struct(
        "LinearParallelParam",
        trans_weight=True,
        **_RANKS,
        has_residual=False,
        **_MEETING,
        type=enum(
            "ParallelType",
            "LINEAR_ALL_REDUCE UNDEFINED LINEAR_REDUCE_SCATTER ALL_GATHER_LINEAR PURE_LINEAR "
            "ALL_GATHER_LINEAR_REDUCE_SCATTER? MAX?",
        ),
        keep_intermediate=False,
        quant_type=enum("QuantType", "UNQUANT UNDEFINED PER_TENSOR PER_CHANNEL PER_GROUP MAX", "QUANT_TYPE_"),
        quant_group_size=0,
        out_data_type=_NO_DTYPE,
        comm_domain="",
    ),
)
