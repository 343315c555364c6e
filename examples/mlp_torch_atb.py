"""A normalised SwiGLU block, written by hand for CANN's torch_atb, and compared with torch."""

import torch
import torch_atb as atb

TOKENS, HIDDEN, WIDE = 8, 64, 96

norm = atb.RmsNormParam(layer_type=atb.RmsNormParam.RmsNormType.RMS_NORM_NORM)
norm.norm_param.epsilon = 1e-6
linear = atb.LinearParam(has_bias=False)
swiglu = atb.ActivationParam(activation_type=atb.ActivationType.ACTIVATION_SWIGLU_FORWARD)

block = (
    atb.GraphBuilder("mlp")
    .set_input_output(["x", "gain", "up_w", "down_w"], ["y"])
    .add_operation(atb.Operation(norm), ["x", "gain"], ["normed"])
    .add_operation(atb.Operation(linear), ["normed", "up_w"], ["up"])
    .add_operation(atb.Operation(swiglu), ["up"], ["gated"])
    .add_operation(atb.Operation(linear), ["gated", "down_w"], ["y"])
    .build()
)

torch.manual_seed(0)
x, gain = torch.randn(TOKENS, HIDDEN), torch.rand(HIDDEN) + 0.5
up_w, down_w = torch.randn(2 * WIDE, HIDDEN) / HIDDEN**0.5, torch.randn(HIDDEN, WIDE) / WIDE**0.5
(y,) = block.forward([tensor.half().npu() for tensor in (x, gain, up_w, down_w)])

gate, value = (x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain @ up_w.T).chunk(2, -1)
expected = (torch.nn.functional.silu(gate) * value) @ down_w.T
torch.testing.assert_close(y.cpu().float(), expected, rtol=0, atol=0.01)
print("The graph agrees with torch.")
