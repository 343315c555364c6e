"""Writes quantised checkpoints of a float decoder, with min-max scales, and runs them as the library does."""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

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


class Written(NamedTuple):
    folder: Path
    model: torch.nn.Module
    """It computes in float32 what the checkpoint stands for, except that its cache is not quantised."""


def modelslim(float_folder, out_folder, kind, *, types=None, group_size=None, old=False, smooth=False, kv_cache=False):
    """A folder in msModelSlim's format, where `kind` is a type such as W8A8, W8A8_DYNAMIC, W8A16 or W4A16.

    `types` gives other types, such as FLOAT, to the linears in whose names a pattern is found. `old` takes the older
    writer's names and layout. `smooth` moves a scale and a shift into each layer's two norms, which get a bias.
    """
    model = _float_model(float_folder, torch.float32)
    norms = _smooth(model) if smooth else ()
    seen, tensors, described = ranges(model), _tensors(model), {}
    for name, linear in _linears(model).items():
        own = next((each for pattern, each in (types or {}).items() if re.search(pattern, name)), kind)
        if own != "FLOAT":
            parts = _modelslim_linear(linear, own, group_size, old, seen[name])
            tensors |= {f"{name}.{key}": value for key, value in parts.items()}
            described |= {f"{name}.{key}": own for key in parts}
    for name in (name for name in seen if kv_cache and name.endswith((".k", ".v"))):
        for part, value in zip(("scale", "offset"), _fit(*seen[name], 8, symmetric=False), strict=True):
            tensors[f"{name}_proj.kv_cache_{part}"], described[f"{name}_proj.kv_cache_{part}"] = value, "C8"
    for norm in norms if old else ():
        tensors |= {
            f"{norm}.module.weight": tensors[f"{norm}.weight"],
            f"{norm}.module.bias": tensors.pop(f"{norm}.bias"),
        }
        described |= {f"{norm}.module.weight": kind, f"{norm}.module.bias": kind}
    described = dict.fromkeys(tensors, "FLOAT") | described | {"model_quant_type": kind}
    described |= {} if old else {"version": "1.0.0", "group_size": group_size or 0, "metadata": {}, "optional": {}}
    described |= {"kv_cache_type": "C8"} if kv_cache else {}
    tag = f"_{kind.lower()}" if old else ""
    _save(float_folder, out_folder, tensors, name=f"quant_model_weight{tag or 's'}")
    Path(out_folder, f"quant_model_description{tag}.json").write_text(json.dumps(described))
    return Written(Path(out_folder), model)


def gptq(float_folder, out_folder, *, bits=4, group_size=32, desc_act=False, format="gptq"):
    """A folder in the GPTQ format, with asymmetric weights. With `desc_act`, linears of one width share an order."""
    model = _float_model(float_folder, torch.float32)
    tensors, half = _tensors(model), 1 << (bits - 1)
    for name, linear in _linears(model).items():
        k = linear.in_features
        places = torch.randperm(k, generator=torch.Generator().manual_seed(k)) if desc_act else torch.arange(k)
        index = places // (k if group_size == -1 else group_size)
        values, scale, zero = _round_weight(linear, bits, index, symmetric=False, dtype=torch.float16)
        del tensors[f"{name}.weight"]
        tensors[f"{name}.qweight"] = words(values + half, bits).T
        tensors[f"{name}.qzeros"] = words((zero.T + half - int(format == "gptq")) % (2 * half), bits)
        tensors |= {f"{name}.scales": scale.T, f"{name}.g_idx": index.int()}
    settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "checkpoint_format": format}
    return Written(_save(float_folder, out_folder, tensors, {"quant_method": "gptq", "sym": False, **settings}), model)


def awq(float_folder, out_folder, *, group_size=32):
    """A folder in the GEMM version of the AWQ format."""
    model = _float_model(float_folder, torch.float32)
    tensors = _tensors(model)
    for name, linear in _linears(model).items():
        index = torch.arange(linear.in_features) // group_size
        values, scale, zero = _round_weight(linear, 4, index, symmetric=False, dtype=torch.float16)
        del tensors[f"{name}.weight"]
        rows = torch.arange(len(values)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        tensors |= {f"{name}.qweight": words(values[rows].T + 8, 4), f"{name}.qzeros": words(zero[rows].T + 8, 4)}
        tensors[f"{name}.scales"] = scale.T
    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return Written(_save(float_folder, out_folder, tensors, settings), model)


def float8(float_folder, out_folder, *, block=(32, 48)):
    """A folder of FP8 weights with a scale for each block."""
    model = _float_model(float_folder, torch.float32)
    tensors = _tensors(model)
    for name, linear in _linears(model).items():
        scale = torch.nn.functional.max_pool2d(linear.weight.abs()[None], block, ceil_mode=True)[0] / 448
        spread = torch.kron(scale, torch.ones(block))[: linear.out_features, : linear.in_features]
        narrow = (linear.weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors |= {f"{name}.weight": narrow, f"{name}.weight_scale_inv": scale}
        linear.weight.data = narrow.float() * spread
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    return Written(_save(float_folder, out_folder, tensors, settings), model)


def words(unsigned, bits):
    """Runs of values along the last axis as int32 words, with the first value lowest."""
    return (unsigned.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def _modelslim_linear(linear, kind, group_size, old, seen):
    bits, k, static = int(kind[1]), linear.in_features, kind in ("W8A8", "W8A8_MIX")
    index = torch.arange(k) // (k if static else group_size or k)
    values, scale, zero = _round_weight(linear, bits, index, symmetric="A16" not in kind)
    parts = {"weight": values.to(torch.int8)}
    if bits == 4 and not old:
        by_columns = kind == "W4A16" and scale.shape[1] == 1
        even, odd = (values[:, ::2], values[:, 1::2]) if by_columns else (values[::2], values[1::2])
        parts["weight"] = (even % 16 + odd * 16).to(torch.int8)
    if old or kind != "W8A8":
        parts |= {"weight_scale": scale, "weight_offset": zero}
    if kind == "W4A8_DYNAMIC":
        parts["scale_bias"] = 8 * linear.weight.sum(1, keepdim=True)
        if group_size:
            first = scale.amax(1, keepdim=True).log2().round().exp2()
            parts |= {"weight_scale": first, "weight_offset": first * 0}
            parts |= {"weight_scale_second": scale / first, "weight_offset_second": zero}
    if static:
        step, offset = _fit(seen[0].min()[None], seen[1].max()[None], 8, symmetric=False)
        whole, correction = step * scale[:, 0], offset * values.sum(1)
        int_bias = ((0 if linear.bias is None else linear.bias) / whole - correction).round()
        parts |= {"input_scale": step, "input_offset": offset, "quant_bias": int_bias.int()}
        parts["deq_scale"] = whole.view(torch.int32).long() if old else whole
    if kind == "W8A8":
        linear.bias = torch.nn.Parameter((int_bias + correction) * whole, requires_grad=False)
        linear.register_forward_pre_hook(lambda _, x: ((x[0] / step + offset).round().clamp(-128, 127) - offset) * step)
    elif "A8" in kind:
        linear.register_forward_pre_hook(lambda _, x: (x[0] / (s := x[0].abs().amax(-1, True) / 127)).round() * s)
    return parts


def _smooth(model):
    """The model computes what it did before. Gives the names of the norms."""
    seen, linears, norms = ranges(model), dict(model.named_modules()), []
    readers = {"input_layernorm": r"self_attn\.[qkv]_proj", "post_attention_layernorm": r"mlp\.(gate|up)_proj"}
    for name, norm in model.named_modules():
        layer, _, kind = name.rpartition(".")
        if after := [key for key in seen if kind in readers and re.fullmatch(rf"{layer}\.{readers[kind]}", key)]:
            low, high = seen[after[0]]
            shift, scale = (low + high) / 2, ((high - low) / 2).sqrt()
            norm.weight.div_(scale)
            norm.bias = torch.nn.Parameter(-shift / scale, requires_grad=False)
            norm.register_forward_hook(lambda module, _, result: result + module.bias)
            for linear in (linears[key] for key in after):
                bias = linear.weight @ shift + (0 if linear.bias is None else linear.bias)
                linear.bias = torch.nn.Parameter(bias, requires_grad=False)
                linear.weight.mul_(scale)
            norms.append(name)
    return norms


def _fit(low, high, bits, symmetric, dtype=torch.float32):
    """A scale and a zero point, such that x stands for (q - zero) * scale with a signed q."""
    half, low, high = 1 << (bits - 1), low.clamp(max=0), high.clamp(min=0)
    scale = (torch.maximum(-low, high) / (half - 1) if symmetric else (high - low) / (2 * half - 1)).to(dtype)
    return scale, torch.zeros_like(low) if symmetric else (-half - low / scale).round().clamp(-half, half - 1)


def _round_weight(linear, bits, index, symmetric, dtype=torch.float32):
    """The values, scales and zero points, where `index` has each column's group. The linear gets the rounded weight."""
    groups = [linear.weight[:, index == group] for group in range(int(index.max()) + 1)]
    low, high = (torch.stack([pick(each, 1) for each in groups], 1) for pick in (torch.amin, torch.amax))
    scale, zero = _fit(low, high, bits, symmetric, dtype)
    values = (linear.weight / scale[:, index] + zero[:, index]).round().clamp(-(1 << (bits - 1)), (1 << (bits - 1)) - 1)
    linear.weight.data = (values - zero[:, index]) * scale[:, index]
    return values, scale, zero


def _linears(model):
    found = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    return {name: each for name, each in found.items() if name != "lm_head" and not re.match(ROUTERS[3:], name)}


def _tensors(model):
    tied = model.config.tie_word_embeddings
    return {key: value for key, value in model.state_dict().items() if not (tied and key == "lm_head.weight")}


def _save(float_folder, out_folder, tensors, settings=None, name="model"):
    (folder := Path(out_folder)).mkdir(parents=True, exist_ok=True)
    own = {key: value.clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}
    save_file(own, folder / f"{name}.safetensors", {"format": "pt"})
    config = json.loads(Path(float_folder, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    _copy_other_files(float_folder, folder)
    return folder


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
