"""A mock Ascend card: the simulator behind the vendor's module names, with faults that a test chooses.

`MOCK_CARD` holds a JSON object. It maps a piece of a generated `model.py` to what goes wrong in such a model.
"""

import json
import os
import signal
import time
import types
from pathlib import Path

TORCH_NPU = "from support.mock_card import install\ninstall()\n"


def host(folder, monkeypatch, faults=None, **modules):
    """Make this process and its children see an Ascend host. A module's source may be replaced, or None."""
    folder.mkdir(exist_ok=True)
    for name, source in ({"torch_npu": TORCH_NPU, "_libatb_torch": "", "torch_atb": ""} | modules).items():
        if source is not None:
            (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("MOCK_CARD", json.dumps(faults or {}))


def install():
    """What `import torch_npu` does. The simulator stays on for the life of the process."""
    from graphc.runtimes import atb_sim
    from graphc.runtimes.backends.base import Runtime

    install.block = atb_sim.simulated()
    install.block.__enter__()
    import torch_npu

    torch_npu.npu.get_device_name = lambda index: "Mock910B"
    torch_npu.npu.matmul, torch_npu.npu.conv = types.SimpleNamespace(), types.SimpleNamespace()
    load, raised = Runtime.load, []

    def load_with_faults(self, folder, *arguments):
        source = (folder / "model.py").read_text()
        fault = next((fault for text, fault in json.loads(os.environ["MOCK_CARD"]).items() if text in source), None)
        if raised or fault == "raises":  # a real device also stays in its error state
            raised.append(True)
            raise RuntimeError(f"aicore error; see {Path.home()}/secret-project/plog/device-0.log")
        if fault == "dies":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "hangs":
            time.sleep(3600)
        run = load(self, folder, *arguments)
        change = {"is off": lambda x: x * 1.05, "rounds otherwise": _one_step_off}.get(fault, lambda x: x)
        return lambda inputs: {name: change(x) for name, x in run(inputs).items()}

    Runtime.load = load_with_faults


def _one_step_off(x):
    """The first element of a float32 becomes its neighbour."""
    x = x.cpu().clone()
    x.view(-1)[:1] = x.view(-1)[:1].nextafter(x.new_zeros(1))
    return x
