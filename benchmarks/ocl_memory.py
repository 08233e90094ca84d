"""Memory over ten thousand training steps of a small model on ocl, with a new batch shape at most steps."""

import random
import warnings

import psutil
import torch

import torchparity.ocl  # noqa: F401

STEPS, WORDS = 10_000, 100


def main() -> None:
    warnings.simplefilter("ignore", torch.ocl.FallbackWarning)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Embedding(WORDS, 16), torch.nn.Tanh(), torch.nn.Linear(16, WORDS)).to("ocl")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(1, STEPS + 1):
        words = torch.randint(WORDS, (random.randint(8, 64),)).to("ocl")
        torch.nn.functional.cross_entropy(model(words), words.flip(0)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (1000, STEPS // 2, STEPS):
            del words
            allocated, reserved = torch.ocl.memory_allocated(), torch.ocl.memory_reserved()
            resident = psutil.Process().memory_info().rss / 2**20
            print(f"step {step:6,}: allocated {allocated:,} B, reserved {reserved:,} B, process {resident:.1f} MB")


if __name__ == "__main__":
    main()
