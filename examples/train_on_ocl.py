"""Train distilgpt2 for three steps on the CPU and on ocl, and compare the losses.

pip install '.[ocl-cpu]' transformers    # or '.[ocl]' beside an OpenCL driver
python examples/train_on_ocl.py          # downloads about 350 MB the first time
"""

import os

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchparity.ocl  # noqa: F401 (registers the device)

MODEL = "distilbert/distilgpt2"
TEXTS = ["An operator should mean the same thing on every device.", "Often it doesn't."]


def train(device: str) -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    # Without dropout, whose random stream no two devices need share, or the Hub's kernels, which refuse other devices.
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_kernels=False
    )
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=5e-5)
    losses = []
    for _ in range(3):
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    os.environ["TORCHPARITY_OCL_FALLBACK"] = "error"  # nothing may run on the CPU instead
    expected, actual = train("cpu"), train("ocl")
    for step, (on_cpu, on_ocl) in enumerate(zip(expected, actual), 1):
        print(f"step {step}: cpu {on_cpu:.6f}  ocl {on_ocl:.6f}")
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    print(f"The same losses on {torch.ocl.get_device_name()}.")
