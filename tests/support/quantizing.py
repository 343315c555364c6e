"""Writes quantised checkpoints of a float decoder, with min-max scales, and runs them as the library does."""

import shutil
from pathlib import Path

import torch

SCHEMES = {
    "W8A8": (8, {"dynamic": True, "strategy": "token"}),
    "W8A8-static": (8, {"dynamic": False, "strategy": "tensor"}),
    "W8A16": (8, None),
    "W4A16": (4, None),
    "W4A8": (4, {"dynamic": True, "strategy": "token"}),
}
ROUTERS = r"re:.*(\.gate|\.router|shared_expert_gate)$"


def compressed(
    float_folder,
    out_folder,
    scheme,
    *,
    group_size=None,
    symmetric=True,
    symmetric_input=True,
    strategy=None,
    ignore=(),
    kv_cache=None,
    sequences=None,
    dtype=torch.float32,
):
    """A checkpoint that the compressed-tensors library writes. `scheme` is a key of SCHEMES, or the library's own.

    Weights are scaled by channel unless `group_size` or `strategy` is given. `ignore` has more targets that stay
    float, beside the head and the routers. `kv_cache` has the arguments of a cache's scheme, such as
    {"strategy": "tensor"}. Static scales are calibrated on `sequences` of token ids, by default on random ones.
    """
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, apply_quantization_config

    if isinstance(scheme, str):
        bits, inputs = SCHEMES[scheme]
        weights = {"num_bits": bits, "symmetric": symmetric, "group_size": group_size}
        weights["strategy"] = strategy or ("group" if group_size else "channel")
        inputs = inputs and {"num_bits": 8, "symmetric": symmetric_input, **inputs}
        scheme = QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
    groups = {f"group_{index}": each for index, each in enumerate(scheme if isinstance(scheme, list) else [scheme])}
    model = _float_model(float_folder, dtype)
    static = kv_cache is not None or any(
        each.input_activations and not each.input_activations.dynamic for each in groups.values()
    )
    seen = ranges(model, sequences) if static else {}
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head", ROUTERS, *ignore], kv_cache_scheme=kv_cache)
    apply_quantization_config(model, config, show_progress=False)
    for name, module in model.named_modules():
        if found := getattr(module, "quantization_scheme", None):
            _calibrate(name, module, found, seen)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stacked = any(isinstance(module, _Experts) for module in model.modules())
    model.save_pretrained(out_folder, save_original_format=not stacked)
    compressor.update_config(out_folder)
    _copy_other_files(float_folder, out_folder)
    return Path(out_folder)


def library_model(folder):
    """A compressed-tensors checkpoint as transformers loads and runs it, in float32, with its activations quantised.

    transformers stacks a model's experts, and then does not quantise their inputs. So here each expert has linears
    of its own, as when the checkpoint was written, and the library's steps for loading are taken on that model.
    """
    import transformers
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import apply_quantization_config
    from safetensors.torch import load_file

    config = transformers.AutoConfig.from_pretrained(folder)
    tensors = {key: value for path in Path(folder).glob("*.safetensors") for key, value in load_file(path).items()}
    if not any(".experts." in key for key in tensors):
        return _float_model(folder, torch.float32)
    settings = transformers.CompressedTensorsConfig.from_dict(config.quantization_config)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    compressor = ModelCompressor.from_compression_config(settings)
    apply_quantization_config(_with_expert_linears(model), compressor.quantization_config, show_progress=False)
    compressor.compress_model(model)
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    assert not unexpected and set(missing) <= {"lm_head.weight"}, (missing, unexpected)
    return model.eval().requires_grad_(False)


def ranges(model, sequences=None):
    """The lowest and highest value, by channel, of each linear's input and of each layer's ATTN.k and ATTN.v."""
    if sequences is None:
        vocabulary = model.get_input_embeddings().weight.shape[0]
        sequences = torch.randint(2, vocabulary, (4, 32), generator=torch.Generator().manual_seed(2))
    seen = {}

    def see(name, values):
        if len(rows := values.reshape(-1, values.shape[-1])):
            low, high = torch.cat([rows, *(each[None] for each in seen.get(name, ()))]).aminmax(dim=0)
            seen[name] = low, high

    linears = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    hooks = [
        module.register_forward_pre_hook(lambda _, given, name=name: see(name, given[0]))
        for name, module in linears.items()
    ]
    attentions = {name: each.layer_idx for name, each in model.named_modules() if hasattr(each, "k_proj")}
    for sequence in sequences:
        cache = model(torch.as_tensor(sequence)[None], use_cache=True).past_key_values
        for name, index in attentions.items():
            see(f"{name}.k", cache.layers[index].keys[0].transpose(0, 1).flatten(1))
            see(f"{name}.v", cache.layers[index].values[0].transpose(0, 1).flatten(1))
    for hook in hooks:
        hook.remove()
    return seen


def _calibrate(name, module, scheme, seen):
    from compressed_tensors.quantization.utils import calculate_qparams

    def fit(base, arguments, low, high):
        for suffix, value in zip(("scale", "zero_point"), calculate_qparams(low, high, arguments), strict=True):
            if (parameter := getattr(module, f"{base}_{suffix}", None)) is not None:
                parameter.data = value.to(parameter.dtype).reshape(parameter.shape)

    if scheme.weights:
        rows, groups = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
        blocks = module.weight.view(rows, -1, groups, module.weight.shape[1] // groups)
        fit("weight", scheme.weights, blocks.amin((1, 3)), blocks.amax((1, 3)))
    for base, key in (("input", name), ("k", f"{name}.k"), ("v", f"{name}.v")):
        if (scale := getattr(module, f"{base}_scale", None)) is not None:
            low, high = (each.view(scale.numel(), -1) for each in seen[key])
            fit(base, scheme.input_activations, low.amin(1), high.amax(1))


class _Experts(torch.nn.ModuleList):
    """Experts with a gate_proj, an up_proj and a down_proj each, in the place of the library's stacked ones."""

    def __init__(self, stacked):
        super().__init__()
        for gate_up, down in zip(stacked.gate_up_proj, stacked.down_proj, strict=True):
            self.append(expert := torch.nn.Module())
            for name, weight in zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True):
                setattr(expert, name, linear := torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta"))
                linear.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)
        self.activation = stacked.act_fn.forward

    def forward(self, x, ids, weights):
        """Every expert sees every token, so that each can be calibrated."""
        results = [each.down_proj(self.activation(each.gate_proj(x)) * each.up_proj(x)) for each in self]
        chosen = torch.stack(results, 1)[torch.arange(len(x))[:, None], ids]
        return (chosen * weights[..., None]).sum(1).to(x.dtype)


def _with_expert_linears(model):
    for name, module in list(model.named_modules()):
        if isinstance(getattr(module, "gate_up_proj", None), torch.nn.Parameter):
            model.set_submodule(name, _Experts(module))
    return model


def _float_model(folder, dtype):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    return _with_expert_linears(model).eval().requires_grad_(False)


def _copy_other_files(float_folder, out_folder):
    for path in Path(float_folder).iterdir():
        weights = ".safetensors" in path.name or ".bin" in path.name
        if path.is_file() and not weights and not Path(out_folder, path.name).exists():
            shutil.copyfile(path, Path(out_folder, path.name))
