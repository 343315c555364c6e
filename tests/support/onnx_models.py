"""Tiny models of ordinary architectures, and their export by either of torch's ONNX exporters."""

import warnings

import torch
from torch import nn

from support.importing import Function


class Only(nn.Module):
    """A transformers model with positional inputs and its first output."""

    def __init__(self, model, names, **fixed):
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[0]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.middle = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
            nn.InstanceNorm2d(8, affine=True),
            nn.LeakyReLU(0.2),
        )
        self.up = nn.ConvTranspose2d(8, 4, 2, stride=2)
        self.head = nn.Conv2d(28, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(skip)
        smooth = nn.functional.interpolate(low, size=skip.shape[2:], mode="bilinear")
        blocky = nn.functional.interpolate(low, scale_factor=2)
        return self.head(torch.cat([skip, self.up(low), smooth, blocky], 1))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 6)
        self.lstm = nn.LSTM(6, 4, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 5, batch_first=True)

    def forward(self, ids):
        return self.gru(self.lstm(self.embed(ids))[0])[0]


def _text(family, **config):
    import transformers

    config = getattr(transformers, f"{family}Config")(vocab_size=50, **config)
    fixed = {"use_cache": False} if hasattr(config, "use_cache") else {}
    model = Only(transformers.AutoModel.from_config(config), ["input_ids", "attention_mask"], **fixed)

    def inputs(batch, tokens):
        mask = torch.ones(batch, tokens, dtype=torch.int64)
        mask[-1, -2:] = 0
        return {"input_ids": torch.randint(3, 50, (batch, tokens)), "attention_mask": mask}

    return model, inputs, {0: "batch", 1: "tokens"}


def _dense(family, name, shape, **config):
    import transformers

    model = transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**config))
    model = model.encoder if family == "Whisper" else model
    return Only(model, [name]), lambda batch, _: {name: torch.randn(batch, *shape)}, {0: "batch"}


_LAYERS = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 24}
_IMAGE = "pixel_values", (3, 32, 32)
_WHISPER = {"d_model": 16, "encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
_WHISPER |= {"decoder_layers": 0, "num_mel_bins": 8, "max_source_positions": 10}
_BART = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
_BART |= {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 24}
MODELS = {
    "gpt2": lambda: _text("GPT2", n_embd=16, n_layer=3, n_head=2, n_positions=64, bos_token_id=1, eos_token_id=2),
    "distilbert": lambda: _text("DistilBert", dim=16, n_layers=3, n_heads=2, hidden_dim=24, max_position_embeddings=64),
    "llama": lambda: _text("Llama", **_LAYERS, num_key_value_heads=1),
    "bart": lambda: _text("Bart", **_BART),
    "vit": lambda: _dense("ViT", *_IMAGE, **_LAYERS, image_size=32, patch_size=8),
    "convnext": lambda: _dense("ConvNext", *_IMAGE, num_stages=2, hidden_sizes=[8, 16], depths=[1, 3]),
    "mobilenet": lambda: _dense("MobileNetV2", *_IMAGE, depth_multiplier=0.1, initializer_range=0.3),
    "whisper": lambda: _dense("Whisper", "input_features", (8, 20), **_WHISPER),
    "unet": lambda: (UNet(), lambda n, s: {"x": torch.randn(n, 3, 2 * s, 2 * s + 2)}, {0: "n", 2: "h", 3: "w"}),
    "tagger": lambda: (Tagger(), lambda batch, _: {"ids": torch.randint(50, (batch, 5))}, {0: "batch"}),
}


def export(name, path, *, dynamo):
    """Returns the module, and the function that makes its inputs from a batch and a length."""
    torch.manual_seed(0)
    model, inputs, axes = MODELS[name]()
    with torch.no_grad():
        for weight in model.parameters():  # exporters merge equal weights, such as those of fresh norms
            weight += 0.1 * torch.randn_like(weight)
    write(model, inputs(2, 7), axes, path, dynamo=dynamo)
    return model, inputs


def write(model, example, axes, path, *, dynamo):
    free = {"dynamic_axes": dict.fromkeys(example, axes), "opset_version": 17}
    if dynamo:
        shapes = (axes,) * len(example)
        free = {"dynamic_shapes": (shapes,) if isinstance(model, Only | Function) else shapes, "verbose": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": list(example), "output_names": ["y"]}
        torch.onnx.export(model.eval(), tuple(example.values()), path, dynamo=dynamo, **names, **free)
