"""An option that can have no effect is not passed over in silence."""

import pytest


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ("--mode train --rounds 9", "--rounds has no effect, since in training, each timed block is one epoch"),
        ("--mode train --block 1", "--block has no effect"),
        ("--steps 5", "--steps has no effect, since it applies only to --mode train"),
        ("--mode train --steps 5 --inputs data.npz", "--steps has no effect, since an epoch is the whole of --inputs"),
        ("--mode train --steps 5", None),
        ("--rounds 9 --block 1", None),
    ],
)
def test_bench(command, options, warning):
    printed = command("bench", "absent.yaml", *options.split(), status=2)
    assert warning in printed if warning else "no effect" not in printed


def test_verify_against(command):
    small = ["mlp", "-p", "batch=2", "-p", "hidden=4"]
    command("run", *small, "-t", "golden", "-o", "y.npz")
    for option in ("--no-fuse", "--opset 23", "--xla", "--timeout 5"):
        printed = command("verify", *small, "--against", "y.npz", *option.split())
        assert f"{option.split()[0]} has no effect" in printed
