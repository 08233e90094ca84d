"""AdamW steps of a Hugging Face model: the program that `recording.py` measures. It knows nothing of torchparity."""

import argparse
import importlib
import json
import resource
import time

import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=["distilbert/distilgpt2", "microsoft/resnet-50"])
parser.add_argument("--steps", type=int, default=1)
parser.add_argument("--size", type=int, default=64, help="tokens in a sequence, or pixels on a side")
parser.add_argument("--device", default="cpu")
parser.add_argument("--import", dest="provider", help="the module that registers the device")
options = parser.parse_args()
if options.provider:
    importlib.import_module(options.provider)

torch.manual_seed(0)
transformers.logging.disable_progress_bar()
# The Hub's kernels are turned off, since they refuse devices that they don't know.
if "gpt" in options.model:
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, use_kernels=False)
    tokens = torch.randint(model.config.vocab_size, (2, options.size))
    batch = {"input_ids": tokens, "labels": tokens}
else:
    model = transformers.AutoModelForImageClassification.from_pretrained(options.model, use_kernels=False)
    batch = {"pixel_values": torch.randn(2, 3, options.size, options.size), "labels": torch.randint(1000, (2,))}
model.to(options.device).train()
batch = {name: tensor.to(options.device) for name, tensor in batch.items()}
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

for _ in range(options.steps):
    start = time.perf_counter()
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    value, peak = loss.item(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"loss": value, "seconds": time.perf_counter() - start, "megabytes": peak}), flush=True)
