"""A training step of `simple_cnn`, as `graphc bench --mode train` takes it, beside the same network in plain torch.

Both start from the same weights and see the same batches, so their loss curves are compared too.
"""

from __future__ import annotations

import tempfile
from itertools import cycle

import torch
from cpu_peers.torch_models import SimpleCnn
from torch import nn

import graphc
from graphc.runtimes.files.tensor_files import read_tensors
from graphc.runtimes.training import trainable
from graphc.verifier.bench.batches import sampled_batches
from graphc.verifier.bench.worker.timing import interleaved, machine

STEPS, RATE = 30, 1e-3


def main() -> None:
    graph, plain = graphc.load("simple_cnn"), SimpleCnn()
    with tempfile.TemporaryDirectory() as scratch:
        folder = graphc.build(graph, "torch", scratch, sample=True)
        weights = {name: tensor.clone() for name, tensor in read_tensors(folder / "weights.safetensors").items()}
        generated = trainable(folder, weights, {}, "cpu")
    generated.start("cross_entropy", RATE, weights)
    plain.load_state_dict(weights)
    optimiser = torch.optim.Adam(plain.parameters(), RATE)
    batches = sampled_batches(graph, graph.dims, "cross_entropy", 0, 10)
    ours, theirs, our_batches, their_batches = [], [], cycle(batches), cycle(batches)

    def plain_step() -> None:
        batch = next(their_batches)
        loss = nn.functional.cross_entropy(plain(batch["image"]), batch["labels"])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        theirs.append(loss.detach())

    print(machine())
    steps = {"graphc": lambda: ours.append(generated.step(generated.placed(next(our_batches)))), "plain": plain_step}
    interleaved(steps, 2)
    times = interleaved(steps, STEPS)
    ratio, gap = times["graphc"].over(times["plain"]), (torch.stack(ours) / torch.stack(theirs) - 1).abs().max()
    print(f"a step over plain torch's: {ratio.value:.3f} [{ratio.low:.3f}, {ratio.high:.3f}] (the aim is 1.05 at most)")
    print(f"largest relative difference between the losses of {len(ours)} steps: {gap:.1e}")


if __name__ == "__main__":
    main()
