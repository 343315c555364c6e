"""Jobs for the real msprobe. It patches torch and keeps one debugger for each process, so each job gets a process.

`make test-long` installs it in a folder of its own, because Keras and others import pandas wherever they find it.
"""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parents[1]
INSTALLED = TESTS.parent / ".venv" / "msprobe"
IDS = torch.randint(2, 96, (2, 11), generator=torch.Generator().manual_seed(3))


def run(*jobs):
    """Each job is the name of a function of this file, and its arguments."""
    assert INSTALLED.is_dir(), "run `make .venv/.msprobe`"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (INSTALLED, TESTS))), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "support.with_msprobe", json.dumps(jobs, default=str)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]


def plant(model, fault):
    """In layer 1, or in the logits."""
    layer = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))[1]
    if fault == "activation":
        setattr(layer.mlp, next(name for name, _ in layer.mlp.named_children() if "act" in name), torch.nn.ReLU())
    elif fault == "scale":
        (layer.self_attn if hasattr(layer, "self_attn") else layer.attn).scaling *= 1.5
    elif fault == "decode":  # right for the prompt, and wrong for each later token
        layer.self_attn.register_forward_hook(lambda module, *_: setattr(module, "scaling", 0.3))
    elif fault == "first_logits":  # wrong for the prompt alone
        right, factors = model.lm_head.forward, iter([1.3])
        model.lm_head.forward = lambda hidden: right(hidden) * next(factors, 1)
    elif fault == "weight":
        layer.self_attn.o_proj.weight[:, :8] = 0
    elif fault == "norm":
        layer.post_attention_layernorm.variance_epsilon = 0.5
    else:
        assert fault is None


def call(model, how):
    mask = torch.ones_like(IDS)
    if how == "plain":
        return model(IDS[:1])
    mask[0, slice(-3, None) if how == "right" else slice(3)] = 0
    if how == "generate":
        return model.generate(input_ids=IDS, attention_mask=mask, max_new_tokens=3, min_new_tokens=3, do_sample=False)
    return model(input_ids=IDS, attention_mask=mask)


def dump_decoder(checkpoint, folder, level, dtype, how, fault, attention="eager", task="tensor"):
    import transformers
    from msprobe.pytorch import PrecisionDebugger

    options = {"dtype": getattr(torch, dtype), "attn_implementation": attention}
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, **options).eval().requires_grad_(False)
    plant(model, fault)
    debugger = PrecisionDebugger(task=task, dump_path=folder, level=level)
    debugger.start(model)
    call(model, how)
    debugger.stop()
    debugger.step()


def read_atb(folder, output):
    from msprobe.core.compare.atb_data_compare import TensorBinFile

    found = {}
    for path in Path(folder).rglob("*.bin"):
        found[path.relative_to(folder).as_posix()] = (file := TensorBinFile(str(path))).get_data()
        assert file.is_valid, path
    torch.save(found, output)


if __name__ == "__main__":
    import msprobe.pytorch  # noqa: F401 - once, for all the jobs
    import transformers.modeling_utils  # noqa: F401

    for name, *arguments in json.loads(sys.argv[1]):
        if not (child := os.fork()):
            try:
                globals()[name](*arguments)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            sys.exit(f"the job {name} {arguments} failed")
