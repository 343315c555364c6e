"""Holds the tensors that graphc reads from a quantised folder to what another program computes, layer by layer.

Whole models are not compared here: an activation at a tie may round either way, and the change then spreads.
"""

import torch

IDS = torch.arange(2, 26)[None]


def watched(model):
    """The input and the output of each projection and each norm, on one sequence."""
    seen, hooks, given = {}, [], {}
    for name, module in model.named_modules():
        if name.endswith(("_proj", "norm")):
            before = lambda _, inputs, name=name: given.__setitem__(name, inputs[0].detach().clone())  # noqa: E731
            after = lambda _, __, output, name=name: seen.__setitem__(name, (given[name], output.detach()))  # noqa: E731
            hooks += [module.register_forward_pre_hook(before, prepend=True), module.register_forward_hook(after)]
    with torch.no_grad():
        model(IDS)
    for hook in hooks:
        hook.remove()
    return seen


def product(tensors, prefix, linear, x):
    """The arithmetic that docs/quantization.md gives for the keys of a linear."""
    part = {key.rpartition(".")[2]: tensors[key] for key in tensors if key.startswith(f"{prefix}.quant.")}
    assert part["weight"].dtype == torch.int8 and all(each.is_contiguous() for each in part.values())
    assert part["scale"].dtype == torch.float32
    weight = part["weight"].double()
    if linear.bits == 4:
        weight = torch.stack([(weight + 8) % 16 - 8, (weight / 16).floor()], -1).flatten(1)
    step, offset = 1, 0
    if linear.activations != "float":
        static = linear.activations == "static"
        step = part["input_scale"] if static else x.abs().amax(-1, keepdim=True) / linear.levels
        offset = part["input_offset"] if static else 0
        x = (x / step + offset).round().clamp(-128, 127)
    x = x.double()
    if linear.weight_only:
        assert part["scale"].shape == part["zero"].shape == (len(weight), linear.groups)
        wide = (weight.unflatten(1, (linear.groups, -1)) - part["zero"][..., None]) * part["scale"][..., None]
        x = (x - offset) * step
        result = (x[..., part["order"]] if linear.ordered else x) @ wide.flatten(1).T
    elif linear.activations == "static":
        assert part["int_bias"].dtype == torch.int32
        result = (x @ weight.T + part["int_bias"]) * part["scale"]
    else:
        result = x @ weight.T * part["scale"] * step
    assert linear.has_bias == (f"{prefix}.bias" in tensors)
    return result + (tensors[f"{prefix}.bias"] if linear.has_bias else 0)


def largest_error(folder, seen, eps):
    """Over the layers, as a share of each one's largest output."""
    from graphc.runtimes.files.quantized import describe
    from graphc.runtimes.files.tensor_files import read_tensors

    tensors, description, errors = read_tensors(folder), describe(folder), []
    assert description.linears.keys() <= seen.keys()
    for name, (x, wanted) in seen.items():
        x = x.float()
        if name in description.linears:
            found = product(tensors, name, description.linears[name], x)
        elif name.endswith("norm"):
            found = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * tensors[f"{name}.weight"]
            found = found + (tensors[f"{name}.bias"] if name in description.norm_biases else 0)
        else:
            found = x @ tensors[f"{name}.weight"].float().T + tensors.get(f"{name}.bias", 0)
        errors.append((found - wanted).abs().max() / wanted.abs().max())
    return float(torch.stack(errors).max())
