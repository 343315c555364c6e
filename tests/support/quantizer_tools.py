"""Run as a program with TOOL FLOAT_FOLDER OUT_FOLDER: the tool writes a checkpoint of each of its cases.

Each folder also gets seen.pt, with what the tool's own layers compute. The tool must be on the path.
"""

import json
import shutil
import sys
import types
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from support.stored_layers import watched

CALIBRATION = torch.randint(2, 96, (4, 1, 48), generator=torch.Generator().manual_seed(3))
BY_GROUP = {"is_lowbit": True, "open_outlier": False, "group_size": 32}
OLD_WRITER = {
    "w8a8": ({}, "safe_tensor", None),
    "w8a8_by_tensor": ({"mm_tensor": True}, "safe_tensor", None),
    "w8a8_smoothed": ({"disable_names": ["model.layers.0.self_attn.k_proj"]}, "safe_tensor", "m2"),
    "w8a8_smoothed_v1": ({}, "ascendV1", "m2"),
    "w8a8_c8": ({"use_kvcache_quant": True}, "ascendV1", None),
    "dynamic": ({"is_dynamic": True}, "safe_tensor", None),
    "w8a16": ({"a_bit": 16, "w_sym": False}, "safe_tensor", None),
    "w4a16": ({"w_bit": 4, "a_bit": 16, "w_sym": False}, "safe_tensor", None),
    "w4a16_v1": ({"w_bit": 4, "a_bit": 16, "w_sym": False}, "ascendV1", None),
    "w4a16_groups": ({"w_bit": 4, "a_bit": 16, "w_sym": False, **BY_GROUP}, "safe_tensor", None),
    "w4a16_groups_v1": ({"w_bit": 4, "a_bit": 16, "w_sym": False, **BY_GROUP}, "ascendV1", None),
    "w4a8_groups": ({"w_bit": 4, "is_dynamic": True, **BY_GROUP}, "safe_tensor", None),
    "w4a8_groups_v1": ({"w_bit": 4, "is_dynamic": True, **BY_GROUP}, "ascendV1", None),
}
NEW_WRITER = {
    "new_w8a8": ("int8", "per_channel", True, "per_tensor"),
    "new_dynamic": ("int8", "per_channel", True, "per_token"),
    "new_w8a16": ("int8", "per_channel", True, None),
    "new_w4a8": ("int4", "per_channel", True, "per_token"),
}
GPTQ = {"4": (4, 32, False, False), "4_sym": (4, -1, False, True), "4_ordered": (4, 32, True, False)}
GPTQ |= {"8": (8, 32, False, False), "8_ordered_uneven": (8, 64, True, False)}
IN_FLOAT16 = ("w4a16_groups", "w4a16_groups_v1", "gemm")
"""In these cases the tool computes with float16 scales or products."""
CASES = {"msmodelslim": [*OLD_WRITER, *NEW_WRITER], "auto_gptq": [*GPTQ], "awq": ["gemm"]}


def old_writer(model, source, out, case):
    from msmodelslim.pytorch.llm_ptq.anti_outlier import AntiOutlier, AntiOutlierConfig
    from msmodelslim.pytorch.llm_ptq.llm_ptq_tools import Calibrator, QuantConfig

    (settings, layout, smoothing), data = OLD_WRITER[case], [[each] for each in CALIBRATION]
    if smoothing:
        config = AntiOutlierConfig(anti_method=smoothing, dev_type="cpu")
        config.ch_align = True  # shifts the channels too; without it the biases are 0
        AntiOutlier(model, calib_data=data, cfg=config).process()
    calibrator = Calibrator(model, QuantConfig(**{"mm_tensor": False, **settings}), calib_data=data)
    calibrator.run()
    calibrator.save(str(out), save_type=[layout])
    shutil.copy(source / "config.json", out)
    return (probed if settings.get("is_dynamic") or case in IN_FLOAT16 else watched)(calibrator.model)


def new_writer(model, source, out, case):
    from msmodelslim.core.base.protocol import BatchProcessRequest
    from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Config, AscendV1Saver
    from msmodelslim.model import IModel
    from msmodelslim.processor.quant.linear import LinearProcessorConfig, LinearQuantProcessor

    class Adapter(IModel):
        model_type, model_path, trust_remote_code = "llama", source, False

    dtype, scope, symmetric, inputs = NEW_WRITER[case]
    settings = {"weight": {"dtype": dtype, "scope": scope, "symmetric": symmetric, "method": "minmax"}}
    if inputs:
        settings["act"] = {"dtype": "int8", "scope": inputs, "symmetric": inputs == "per_token", "method": "minmax"}
    config = LinearProcessorConfig(qconfig=settings, exclude=["*.0.mlp.down_proj"])
    request, quantizer = BatchProcessRequest("model", model.model), LinearQuantProcessor(model, config)
    quantizer.preprocess(request)
    for ids in CALIBRATION:
        model(ids)
    quantizer.postprocess(request)
    saver = AscendV1Saver(model, AscendV1Config(save_directory=str(out)), Adapter())
    saver.postprocess(request)
    saver.post_run()
    return (probed if inputs == "per_token" else watched)(model)


def probed(model):
    """With an identity matrix as each linear's input, which every way of rounding an input keeps exact.

    AutoAWQ rounds an input to float16. msModelSlim imitates dynamic activations with a zero point or by channel,
    which is not how the vendor's kernel rounds them.
    """
    seen = watched(model)
    for name, module in projections(model):
        seen[name] = (x := torch.eye(seen[name][0].shape[-1])[None]), module(x).detach()
    return seen


def bare(package):
    """Lets a package's layers be imported without its __init__, which wants an older transformers."""
    module = sys.modules[package] = types.ModuleType(package)
    module.__path__ = [str(next(Path(each, package) for each in sys.path if Path(each, package).is_dir()))]


def projections(model):
    return [(name, each) for name, each in model.named_modules() if name.endswith("_proj")]


def save(model, source, out, settings):
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (out / "config.json").write_text(json.dumps(config))
    save_file({key: value.contiguous() for key, value in model.state_dict().items()}, out / "model.safetensors")


def auto_gptq(model, source, out, case):
    from auto_gptq.nn_modules.qlinear import qlinear_cuda, qlinear_cuda_old
    from auto_gptq.quantization.gptq import GPTQ as Solver

    (bits, group_size, ordered, symmetric), seen = GPTQ[case], watched(model)
    torch.cuda.synchronize = lambda: None  # the solver calls it on a CPU too
    for name, linear in projections(model):
        solver = Solver(linear)
        solver.quantizer.configure(bits, perchannel=True, sym=symmetric, mse=False)
        solver.add_batch(*seen[name])
        scale, zero, index = solver.fasterquant(percdamp=0.1, group_size=group_size, actorder=ordered)
        kind = (qlinear_cuda if ordered else qlinear_cuda_old).QuantLinear
        packed = kind(bits, group_size, linear.in_features, linear.out_features, linear.bias is not None)
        packed.pack(linear, scale, zero, index)
        model.set_submodule(name, packed)
    save(model, source, out, {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": ordered})
    return watched(model.float())


def awq(model, source, out, case):
    from awq.modules.linear.gemm import WQLinear_GEMM

    for name, linear in projections(model):
        low, high = linear.weight.unflatten(1, (-1, 32)).aminmax(dim=-1)
        scale = (high - low) / 14
        zero = (-low / scale).ceil()
        model.set_submodule(
            name, WQLinear_GEMM.from_linear(linear, 4, 32, False, scale.T.contiguous(), zero.T.contiguous())
        )
    save(model, source, out, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"})
    return probed(model)


def main(tool, source, outs):
    if tool != "msmodelslim":
        bare(tool)
    for case in CASES[tool]:
        write = {"auto_gptq": auto_gptq, "awq": awq}.get(tool, old_writer if case in OLD_WRITER else new_writer)
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
        (out := outs / case).mkdir(mode=0o750, parents=True)
        torch.save(write(model.eval(), source, out, case), out / "seen.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
