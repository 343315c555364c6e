"""A strict CPU simulator of ATB's `_libatb_torch` and `torch_atb` modules on an Atlas A2, with a stand-in `torch_npu`.

It imports nothing from the rest of graphc, so that agreement with the golden means something.
"""

from .device import as_device, as_host
from .environment import simulated
from .errors import AtbRefusalError, AtbUncheckedError, AtbWarning, NotSimulatedError, SimulatorError
from .recorder import recording, recording_tree
from .script import run_script

__all__ = [
    "AtbRefusalError",
    "AtbUncheckedError",
    "AtbWarning",
    "NotSimulatedError",
    "SimulatorError",
    "as_device",
    "as_host",
    "recording",
    "recording_tree",
    "run_script",
    "simulated",
]
