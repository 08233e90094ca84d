"""A training step on ocl beside the CPU's, eager and compiled. Run it alone on the machine.

python benchmarks/ocl_models.py [gpt] [resnet]

If tinygrad is installed, it is timed too, on the same OpenCL runtime.
"""

import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable

# If ATen paid for page faults, the pool alone would make ocl look better. glibc reads these at start.
WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
if not os.environ.items() >= WARM_ALLOCATOR.items():
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | WARM_ALLOCATOR)

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

import torchparity.ocl  # noqa: E402, F401

os.environ["TORCHPARITY_OCL_FALLBACK"] = "error"
WORDS, CONTEXT, WIDTH, HEADS = 2048, 128, 256, 4
ROUNDS, STEPS = 4, 6


class DecoderLayer(nn.Module):
    heads = HEADS

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mix = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = [part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.project(x).chunk(3, 2)]
        x = x + self.merge(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mix(x)


class Decoder(nn.Module):
    """A GPT of 3.7 million parameters, whose output shares its word vectors."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = (nn.Parameter(0.02 * torch.randn(count, WIDTH)) for count in (WORDS, CONTEXT))
        self.layers = nn.Sequential(*(DecoderLayer() for _ in range(4)), nn.LayerNorm(WIDTH))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return F.linear(self.layers(F.embedding(tokens, self.words) + self.places), self.words).flatten(0, 1)


def normalised(channels: int, filters: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(channels, filters, size, stride, size // 2, bias=False), nn.BatchNorm2d(filters)]


class Residual(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        stride = filters // channels
        self.path = nn.Sequential(
            *normalised(channels, filters, 3, stride), nn.ReLU(True), *normalised(filters, filters, 3)
        )
        self.shortcut = nn.Sequential(*(normalised(channels, filters, 1, stride) if stride > 1 else ()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.path(x).add_(self.shortcut(x)).relu_()


def resnet18() -> nn.Module:
    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    stem = *normalised(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


def workload(name: str) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """The GPT has a batch of 4, and the ResNet 8 images of 64 by 64."""
    torch.manual_seed(0)
    if name == "gpt":
        return Decoder(), torch.randint(WORDS, (4, CONTEXT)), torch.randint(WORDS, (4 * CONTEXT,))
    return resnet18(), torch.randn(8, 3, 64, 64), torch.randint(10, (8,))


def training_step(name: str, device: str, is_compiled: bool) -> Callable[[], float]:
    """The GPT has AdamW and clipping, and the ResNet SGD with momentum."""
    model, inputs, labels = workload(name)
    if name == "gpt":
        optimizer = torch.optim.AdamW(model.to(device).parameters())
    else:
        optimizer = torch.optim.SGD(model.to(device).parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    inputs, labels, forward = inputs.to(device), labels.to(device), torch.compile(model) if is_compiled else model

    def step() -> float:
        optimizer.zero_grad()
        (loss := F.cross_entropy(forward(inputs), labels)).backward()
        if name == "gpt":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def compare(name: str) -> None:
    steps = {
        f"{device} {'compiled' if is_compiled else 'eager'}": training_step(name, device, is_compiled)
        for device in ("cpu", "ocl")
        for is_compiled in (False, True)
    }
    if importlib.util.find_spec("tinygrad"):
        import tinygrad_peer

        steps["tinygrad"] = tinygrad_peer.training_step(name, *workload(name))
    losses = {label: [step(), step()] for label, step in steps.items()}
    for each in losses.values():
        torch.testing.assert_close(each, losses["cpu eager"], rtol=2e-3, atol=0)
    times: dict[str, list[float]] = {label: [] for label in steps}
    for _ in range(ROUNDS):
        for label, step in steps.items():
            time.sleep(0.05)  # the other side's idle threads spin for a while
            for _ in range(STEPS):
                start = time.perf_counter()
                step()
                times[label].append(time.perf_counter() - start)
    medians = {label: statistics.median(each) for label, each in times.items()}
    print(f"{name}: " + ", ".join(f"{label} {seconds * 1e3:.1f} ms" for label, seconds in medians.items()))
    fastest = min(medians["cpu eager"], medians["cpu compiled"])
    print(f"  eager {medians['cpu eager'] / medians['ocl eager']:.2f}x the CPU's eager;", end=" ")
    print(f"compiled {fastest / medians['ocl compiled']:.2f}x the CPU's faster way", flush=True)


if __name__ == "__main__":
    properties = torch.ocl.get_device_properties()
    if properties.kind == "cpu":
        torch.set_num_threads(properties.compute_units)
    print(f"{properties.name} ({properties.platform}), {torch.get_num_threads()} threads")
    for model_name in sys.argv[1:] or ["gpt", "resnet"]:
        compare(model_name)
