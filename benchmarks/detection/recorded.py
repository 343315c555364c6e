"""Real models in the transformers library, on real text. Hooks record their tensors and plant faults in them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor, nn

import graphc

# The openings of "A Tale of Two Cities" by Dickens, "Pride and Prejudice" by Austen and "Moby-Dick" by Melville.
TEXTS = [
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of foolishness, it"
    " was the epoch of belief",
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a"
    " wife.",
    "Call me Ishmael. Some years ago, never mind how long precisely, having little or no money in my purse",
]


class Site(NamedTuple):
    """Where a tensor of the spec is in a layer of the library."""

    module: str
    is_input: bool = False


class Recorded:
    """One model in one dtype: its spec, its inputs, and the library's tensors under the spec's names."""

    hub_name: str
    sites: dict[str, Site]
    projections: tuple[str, ...]
    """Those that make q, k and v."""
    attention: str
    last_layer_output: str
    output: str
    faulty_layers: tuple[int, ...]
    graph: graphc.Graph
    inputs: dict[str, Tensor]
    layers: nn.ModuleList

    def __init__(self, auto: type, dtype: str, attention: str) -> None:
        self.model = auto.from_pretrained(self.hub_name, dtype=getattr(torch, dtype), attn_implementation=attention)
        self.weights = self.model.state_dict()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.hub_name)

    def forward(self, tensors: dict[str, Tensor]) -> None:
        """Run the model, and add the tensors from outside the layers."""
        raise NotImplementedError

    def name_of(self, layer: int, tensor: str) -> str:
        is_last = (layer, tensor) == (len(self.layers) - 1, "y")
        return self.last_layer_output if is_last else f"layers.{layer}.{tensor}"

    @contextlib.contextmanager
    def changing(self, layer: int, site: Site, change: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
        module = self.layers[layer].get_submodule(site.module)
        if site.is_input:
            handle = module.register_forward_pre_hook(lambda _, given: change(given[0]))
        else:
            handle = module.register_forward_hook(lambda _, given, result: change(result))
        with handle:
            yield

    def setting(self, layer: int, module: str, attribute: str, value: object) -> mock._patch:
        return mock.patch.object(self.layers[layer].get_submodule(module), attribute, value)

    @torch.no_grad()
    def record(self) -> dict[str, Tensor]:
        """Every tensor that passes between the library's modules, with its faults if any are planted."""
        tensors: dict[str, Tensor] = {}
        sites = self.sites | {name: Site(name) for name in self.projections}
        with contextlib.ExitStack() as hooks:
            for layer, (name, site) in ((n, each) for n in range(len(self.layers)) for each in sites.items()):
                hooks.enter_context(self.changing(layer, site, partial(tensors.__setitem__, self.name_of(layer, name))))
            self.forward(tensors)
        for layer in range(len(self.layers)):
            parts = [tensors.pop(self.name_of(layer, name)) for name in self.projections]
            tensors[self.name_of(layer, "qkv")] = torch.cat(parts, -1)
        return tensors

    def layer_outputs(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        names = ["embedded", *(self.name_of(layer, "y") for layer in range(len(self.layers))), self.output]
        return {name: tensors[name] for name in names}


class SmolLM2(Recorded):
    hub_name, faulty_layers = "HuggingFaceTB/SmolLM2-135M-Instruct", (2, 11, 20, 28)
    attention, last_layer_output, output = "self_attn", "decoded", "logits"
    projections = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    sites = {  # noqa: RUF012
        "attention_in": Site("input_layernorm"),
        "merged": Site("self_attn.o_proj", is_input=True),
        "attention_out": Site("self_attn.o_proj"),
        "residual": Site("post_attention_layernorm", is_input=True),
        "mlp_in": Site("post_attention_layernorm"),
        "gate": Site("mlp.gate_proj"),
        "up": Site("mlp.up_proj"),
        "activated": Site("mlp.act_fn"),
        "gated": Site("mlp.down_proj", is_input=True),
        "mlp_out": Site("mlp.down_proj"),
        "y": Site(""),
    }

    def __init__(self, dtype: str, attention: str = "sdpa") -> None:
        super().__init__(transformers.AutoModelForCausalLM, dtype, attention)
        ids, self.layers = torch.tensor(self.tokenizer(TEXTS[0]).input_ids), self.model.model.layers
        places = torch.arange(len(ids))
        self.inputs = {"input_ids": ids, "position_ids": places, "seq_len": torch.tensor([len(ids)]), "slots": places}
        self.graph = graphc.load("llama_prefill", {"blocks": 4, "max_positions": 64}, dtype)

    def forward(self, tensors: dict[str, Tensor]) -> None:
        result = self.model(self.inputs["input_ids"][None], use_cache=False, output_hidden_states=True)
        tensors.update(embedded=result.hidden_states[0], normed=result.hidden_states[-1], logits=result.logits)
        tensors.update({name: x[0] for name, x in tensors.items()})


class MiniLM(Recorded):
    hub_name, faulty_layers = "sentence-transformers/all-MiniLM-L6-v2", (0, 2, 3, 5)
    attention, last_layer_output, output = "attention.self", "encoded", "encoded"
    projections = ("attention.self.query", "attention.self.key", "attention.self.value")
    sites = {  # noqa: RUF012
        "merged": Site("attention.output.dense", is_input=True),
        "attention_out": Site("attention.output.dense"),
        "residual": Site("attention.output.LayerNorm", is_input=True),
        "mlp_in": Site("attention.output.LayerNorm"),
        "up": Site("intermediate.dense"),
        "activated": Site("intermediate.intermediate_act_fn"),
        "mlp_out": Site("output.dense"),
        "summed": Site("output.LayerNorm", is_input=True),
        "y": Site("output.LayerNorm"),
    }

    def __init__(self, dtype: str, attention: str = "sdpa") -> None:
        super().__init__(transformers.AutoModel, dtype, attention)
        self.batch, self.layers = self.tokenizer(TEXTS, padding=True, return_tensors="pt"), self.model.encoder.layer
        self.inputs = {name: self.batch[name] for name in ("input_ids", "token_type_ids")}
        self.inputs["position_ids"] = torch.arange(self.batch["input_ids"].shape[1])[None]
        self.inputs["mask"] = self.batch["attention_mask"].bool()[:, None, None]
        self.graph = graphc.load(Path(__file__).with_name("minilm.yaml"), dtype=dtype)

    def forward(self, tensors: dict[str, Tensor]) -> None:
        tensors["embedded"] = self.model(**self.batch, output_hidden_states=True).hidden_states[0]
