"""The table of operation types. To simulate another, subclass `Op` and move its name into `SIMULATED`."""

from collections.abc import Callable

from ..errors import AtbRefusalError, NotSimulatedError, warn
from .activation import make_activation
from .attention.cache import ReshapeAndCache
from .attention.paged_attention import PagedAttention
from .attention.rope import Rope
from .attention.self_attention import SelfAttention
from .base import Op
from .collectives import AllGather, AllReduce, LinearParallel
from .elewise import make_elewise
from .experts import MoeInitRouting, MoeTokenUnpermute
from .grouped_matmul import GroupedMatmul
from .linear import Linear
from .movement import AsStrided, Concat, Repeat, Slice, Split, Transpose
from .norm import make_layer_norm, make_rms_norm
from .params import Params
from .quantized.matmuls import W8A8MatMul, WeightOnlyMatMul
from .quantized.quantizers import DynamicQuant
from .reduction import Reduce, Softmax
from .routing import GroupTopk, MoeTopkSoftmax
from .selection import Gather, Pad, Sort, Where, make_fill

__all__ = ["NOT_SIMULATED", "SIMULATED", "Op", "create_op"]

SIMULATED: dict[str, Callable[[Params], Op]] = {
    "Activation": make_activation,
    "AllGather": AllGather,
    "AllReduce": AllReduce,
    "AsStrided": AsStrided,
    "Concat": Concat,
    "DynamicQuant": lambda _: DynamicQuant(),
    "Elewise": make_elewise,
    "Fill": make_fill,
    "Gather": Gather,
    "GroupTopk": GroupTopk,
    "GroupedMatmul": GroupedMatmul,
    "LayerNorm": make_layer_norm,
    "Linear": Linear,
    "LinearParallel": LinearParallel,
    "MoeInitRouting": MoeInitRouting,
    "MoeTokenUnpermute": lambda _: MoeTokenUnpermute(),
    "MoeTopkSoftmax": MoeTopkSoftmax,
    "Pad": lambda _: Pad(),
    "PagedAttention": PagedAttention,
    "Reduce": Reduce,
    "Repeat": Repeat,
    "ReshapeAndCache": ReshapeAndCache,
    "RmsNorm": make_rms_norm,
    "Rope": Rope,
    "SelfAttention": SelfAttention,
    "Slice": Slice,
    "Softmax": Softmax,
    "Sort": Sort,
    "Split": Split,
    "Transpose": Transpose,
    "W4A16MatMul": lambda params: WeightOnlyMatMul(params, packed=True),
    "W8A16MatMul": lambda params: WeightOnlyMatMul(params, packed=False),
    "W8A8MatMul": W8A8MatMul,
    "Where": lambda _: Where(),
}

NOT_SIMULATED = frozenset(
    """
    AclrtCmoAsync AddRmsNorm AddRmsNormDynamicQuant AddRmsNormQuant AllToAll AllToAllV Argsort
    BlockCopy Broadcast Cast Cumsum DequantBias DequantRopeQuantKvcache DequantSwigluQuant DynamicNTK
    Gating IndexAdd IndexSelect Indexput InplaceNanToNum KvCache LinearSparse
    Matmul MoeComputeExpertTokens MultiLatentAttention Multinomial
    Nonzero Onehot PromptFlashAttention Recv ReduceScatter Scatter Send SetValue Sigmoid Std TopkToppSampling
    Transdata Unpad VectorNorm W16A16SCMatMul W4A8MatMul
    """.split()  # noqa: SIM905
)


def create_op(op_type: str, text: str, label: str) -> Op:
    if op_type not in SIMULATED and op_type not in NOT_SIMULATED:
        raise AtbRefusalError(f"no operation type is registered as {op_type!r}; names are case-sensitive")
    params = Params.parse(text)
    if op_type in NOT_SIMULATED:
        raise NotSimulatedError(f"the {op_type} operation")
    op = SIMULATED[op_type](params)
    for remark in params.misplaced_keys():
        warn(f"{label}: {remark}")
    return op
