"""`graphc generate`, against the greedy tokens of the transformers library."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import SMOLLM2, case
from support.tiny_llama import write_checkpoint, write_config, write_tokenizer

import graphc
from graphc.cli import execute
from graphc.compiler.targets import NAMES

IDS = [5, 9, 2, 7, 100, 3, 8, 41, 77, 12, 13, 200, 6]
TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"
QWEN2 = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model")


def library_tokens(source, prompt, count):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    given = torch.tensor([prompt])
    found = model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=count, do_sample=False)
    return found[0, len(prompt) :].tolist()


def ids(model, prompt=IDS, target="torch", **options):
    return [token.id for token in graphc.generate(model, target, prompt, **options)]


def reciting(model, tokens):
    """Changes the weights so that each of the tokens is followed by the next."""
    weights = {key: tensor * ("proj" not in key) for key, tensor in load_file(model / "model.safetensors").items()}
    weights["lm_head.weight"].zero_()[tokens[1:]] = weights["model.embed_tokens.weight"][tokens[:-1]]
    save_file(weights, model / "model.safetensors")


@pytest.mark.parametrize("target", [case(name, slow=name != "torch") for name in NAMES])
def test_the_tokens_are_the_librarys_across_a_block(tmp_path, target):
    model = write_checkpoint(tmp_path / "model", model_type="mistral", sliding_window=6, eos_token_id=259)
    loaded = graphc.load(model, dtype="float16" if target == "atb" else None)
    assert ids(loaded, target=target, max_new_tokens=8) == library_tokens(model, IDS, 8)


def test_only_the_last_layers_of_a_qwen_slide(tmp_path):
    model = write_checkpoint(tmp_path / "model", model_type="qwen3", head_dim=16, **QWEN2)
    gains = {f"model.layers.{i}.self_attn.{x}_norm.weight": torch.ones(16) for i in range(2) for x in "qk"}
    save_file(load_file(model / "model.safetensors") | gains, model / "model.safetensors", {"format": "pt"})
    expected = library_tokens(model, IDS, 6)
    assert ids(model, max_new_tokens=6) == expected != ids(graphc.load(model, {"full_layers": 0}), max_new_tokens=6)


@pytest.mark.slow
def test_ranks_give_the_same_tokens(model):
    assert ids(model, max_new_tokens=6, tensor_parallel=2) == ids(model, max_new_tokens=6)


def test_the_template_is_applied_unless_the_text_is_raw(model):
    tokenizer = write_tokenizer(model, TEMPLATE)
    assert ids(model, "hi", max_new_tokens=4) == ids(model, tokenizer.encode("[hi]>").ids, max_new_tokens=4)
    raw = ids(model, tokenizer.encode("hi").ids, max_new_tokens=4)
    assert ids(model, "hi", max_new_tokens=4, raw=True) == raw != ids(model, "hi", max_new_tokens=4)
    write_tokenizer(model)
    assert ids(model, "hi", max_new_tokens=4) == raw


def test_whole_characters_go_to_stdout_until_the_end_token_and_notes_to_stderr(model, capsys):
    reciting(model, [*write_tokenizer(model).encode("a中é!").ids, 256])
    write_config(model, eos_token_id=write_tokenizer(model).encode("!").ids[0])
    assert [token.text for token in graphc.generate(model, "torch", "a")] == ["", "", "中", "", "é", ""]
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [257, 256]}))
    with pytest.raises(SystemExit, match="0"):
        execute(["generate", str(model), "-t", "atb", "--dtype", "float16", "--prompt", "a"])
    printed = capsys.readouterr()
    assert printed.out == "中é!\n" and "simulated" in printed.err
    assert [token.text for token in graphc.generate(model, "torch", "a", max_new_tokens=1)] == ["\ufffd"]


def test_by_default_it_stops_at_the_last_position(model, command):
    printed = command("generate", model, "-t", "torch", "--prompt-ids", ",".join(["7"] * 62))
    assert printed.splitlines()[0].count(",") == 2 and "no position is left" in printed


def test_logits_that_overflow_are_an_error(model):
    weights = load_file(model / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"] * 5e4}, model / "model.safetensors")
    with pytest.raises(graphc.TargetError, match="token 1 hold inf"):
        ids(graphc.load(model, dtype="float16"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("model", "--prompt", "hi"), "has no tokenizer, such as a tokenizer.json; give the prompt as token ids"),
        (("model", "--prompt-ids", "1,2", "--max-new-tokens", 64), "64 positions (max_position_embeddings)"),
        (("model", "--prompt-ids", "1,260"), "the token 260, but the model's token ids go from 0 to 259"),
        (("model", "--prompt-ids", "1", "-p", "blocks=1"), "this prompt needs 4"),
        (("model", "--prompt-ids", "1", "--prompt", "hi"), "not both"),
        (("model",), "--prompt"),
        (("bare", "--prompt-ids", "1"), "only a configuration; give the weights"),
        (("mlp", "--prompt-ids", "1"), "mlp is a spec"),
    ],
)
def test_refusals(model, tmp_path, command, arguments, message):
    write_config(tmp_path / "bare")
    assert message in command("generate", "-t", "torch", *arguments, status=2)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "dtype"), [("atb", "float16"), ("relax", "float32")])
@pytest.mark.parametrize("name", [SMOLLM2, "distilbert/distilgpt2"])
def test_a_real_model_gives_the_librarys_text(cli, name, target, dtype):
    from transformers import AutoTokenizer

    text, tokenizer = "The capital of France is", AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(text)["input_ids"]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    expected = tokenizer.decode(library_tokens(name, prompt, 20), skip_special_tokens=True)
    done = cli("generate", f"hf:{name}", "-t", target, "--dtype", dtype, "--prompt", text, "--max-new-tokens", 20)
    assert len(expected) > 20 and done.stdout == expected + "\n"
