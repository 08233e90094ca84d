"""Memory in training on ocl: over many steps with changing batch shapes, and at its peak beside the CPU's."""

import random

import psutil
import torch
from ocl_models import training_step
from torch.profiler import ProfilerActivity, profile

STEPS, WORDS = 2000, 100


def over_many_steps() -> None:
    model = torch.nn.Sequential(torch.nn.Embedding(WORDS, 16), torch.nn.Tanh(), torch.nn.Linear(16, WORDS)).to("ocl")
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, STEPS + 1):
        words = torch.randint(WORDS, (random.randint(8, 64),)).to("ocl")
        torch.nn.functional.cross_entropy(model(words), words.flip(0)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (STEPS // 4, STEPS // 2, STEPS):
            del words
            allocated, reserved = torch.ocl.memory_allocated(), torch.ocl.memory_reserved()
            resident = psutil.Process().memory_info().rss / 2**20
            print(f"step {step:6,}: allocated {allocated:,} B, reserved {reserved:,} B, process {resident:.1f} MB")


def peak_on_the_cpu(name: str) -> int:
    """The most bytes that its allocator had handed out."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step = training_step(name, "cpu", False)
        step(), step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max())


def compare_peaks(name: str) -> None:
    theirs = peak_on_the_cpu(name)
    torch.ocl.empty_cache()
    torch.ocl.reset_peak_memory_stats()
    step = training_step(name, "ocl", False)
    step(), step(), step()
    allocated, reserved = torch.ocl.max_memory_allocated(), torch.ocl.max_memory_reserved()
    print(
        f"{name}: cpu {theirs / 2**20:.0f} MB; ocl {allocated / theirs:.2f}x, or {reserved / theirs:.2f}x with its pool"
    )


if __name__ == "__main__":
    over_many_steps()
    for model_name in ("gpt", "resnet"):
        compare_peaks(model_name)
