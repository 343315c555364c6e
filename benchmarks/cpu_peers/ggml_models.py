"""llama.cpp's side of a race: a Llama checkpoint as GGUF, quantised by llama.cpp itself, and run through its C API."""

from __future__ import annotations

import gguf
import llama_cpp
import numpy
import torch
from safetensors.torch import load_file

from .decoders import CACHE, WEIGHTS, config_of, float_checkpoint, making

llama_cpp._logger.set_verbose(False)
llama_cpp.llama_backend_init()


def features():
    return f"llama-cpp-python {llama_cpp.__version__}, {llama_cpp.llama_print_system_info().decode().strip(' |')}"


def _write_float(name, path):
    config, writer = config_of(name), gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, weight in load_file(float_checkpoint(name) / WEIGHTS).items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp's rope turns neighbours, and not halves
            weight = weight.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(key, (".weight",)), (weight if weight.ndim > 1 else weight.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def model_file(name, kind):
    """The quantiser chooses each tensor's type, as it does for its users. So Q4_0 has a head of 6 or 8 bits."""
    if not (path := CACHE / name / f"{kind}.gguf").exists():
        with making(path) as unfinished:
            if kind == "F16":
                _write_float(name, unfinished)
            else:
                options = llama_cpp.llama_model_quantize_default_params()
                options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
                if llama_cpp.llama_model_quantize(bytes(model_file(name, "F16")), bytes(unfinished), options):
                    raise RuntimeError(f"llama.cpp could not quantise {name} to {kind}")
    return path


class LlamaCpp:
    """Every setting is the default, but the threads, the context's length and the choice of flash attention."""

    def __init__(self, name, kind, prompt, new, threads, flash):
        self.flash = flash
        self.path, self.threads, self.vocabulary = model_file(name, kind), threads, config_of(name)["vocab_size"]
        self.tokens = [(llama_cpp.llama_token * len(each))(*each) for each in (prompt, *([token] for token in new))]
        self.batches = [llama_cpp.llama_batch_get_one(each, len(each)) for each in self.tokens]

    def load(self):
        model = llama_cpp.llama_model_load_from_file(bytes(self.path), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = sum(map(len, self.tokens)), *[self.threads] * 2
        options.flash_attn_type = int(self.flash)
        self.context = model and llama_cpp.llama_init_from_model(model, options)
        if not self.context:
            raise RuntimeError(f"llama.cpp could not load {self.path}")
        return self

    def _read(self, batches, start):
        """Such a batch asks only for the logits of its last token."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, start, -1)
        for batch in batches:
            if status := llama_cpp.llama_decode(self.context, batch):
                raise RuntimeError(f"llama_decode gave {status}")
            logits = llama_cpp.llama_get_logits_ith(self.context, -1)
        return torch.tensor(numpy.ctypeslib.as_array(logits, (self.vocabulary,)))

    def prompt(self):
        return self._read(self.batches[:1], 0)

    def decode(self):
        return self._read(self.batches[1:], len(self.tokens[0]))

    def bytes_read(self):
        """The weights that a token reads. The embedding table counts only where it is also the head."""
        sizes = {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(self.path).tensors}
        return sum(sizes.values()) - (sizes["token_embd.weight"] if "output.weight" in sizes else 0)
