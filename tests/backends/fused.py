"""Fused kernels, each with its plain reference and one ordinary call. Those in WRONG have a fault."""

import math

import torch
import torch.nn.functional as F


def noise(*shape, grad=True, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).requires_grad_(grad)


def up(x):
    return x if x.dtype == torch.float64 else x.float()


def layer_norm(x, gain, shift):
    x32 = x.float()
    centred = x32 - x32.mean(-1, keepdim=True)
    return (centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * gain + shift).to(x.dtype)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, shift):
        variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
        scale = torch.rsqrt(variance + 1e-5)
        normal = (x.float() - mean) * scale
        ctx.save_for_backward(normal, scale, gain)
        return torch.addcmul(shift, normal, gain).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        normal, scale, gain = ctx.saved_tensors
        inner = (grad.float() * gain).sum_to_size(normal.shape)
        projected = inner - inner.mean(-1, keepdim=True) - normal * (inner * normal).mean(-1, keepdim=True)
        return projected * scale, grad.float() * normal, grad.float()


class LayerNormIgnoringGradStrides(LayerNorm):
    @staticmethod
    def backward(ctx, grad):
        if grad.dim() == 2 and grad.t().is_contiguous():
            grad = grad.as_strided(grad.shape, (grad.size(1), 1))
        return LayerNorm.backward(ctx, grad)


def layer_norm_from_raw_moments(x, gain, shift):
    mean = x.float().mean(-1, keepdim=True)
    variance = x.float().square().mean(-1, keepdim=True) - mean * mean
    return ((x.float() - mean) * torch.rsqrt(variance + 1e-5) * gain + shift).to(x.dtype)


def softmax(logits):
    return logits.softmax(-1)


def _online_softmax(logits, guard):
    if not logits.dim():
        raise NotImplementedError
    top, total = torch.full_like(up(logits[..., :1]), -math.inf), 0
    for block in up(logits).split(max(16, logits.size(-1) // 8), -1):
        new = torch.maximum(top, block.detach().amax(-1, keepdim=True))
        shift = guard(new)
        total, top = total * (top - shift).exp() + (block - shift).exp().sum(-1, keepdim=True), new
    return ((up(logits) - top).exp() / total).to(logits.dtype)


def online_softmax(logits):
    return _online_softmax(logits, lambda top: top.masked_fill(top == -math.inf, 0))


def online_softmax_unguarded(logits):
    return _online_softmax(logits, lambda top: top)


def attention(q, k, v, mask):
    return ((q @ k.mT / math.sqrt(q.size(-1)) + mask).softmax(-1)) @ v


def _tiled_attention(q, k, v, mask, length):
    if not q.dim() == k.dim() == v.dim() == 4 or len({q.dtype, k.dtype, v.dtype, mask.dtype}) > 1:
        raise NotImplementedError
    mask = mask.expand(*mask.shape[:-1], k.size(2))
    top, total, out = torch.tensor(-math.inf), 0, 0
    for start in range(0, length, 256):
        part = slice(start, min(start + 256, length))
        scores = up(q) * q.size(-1) ** -0.5 @ up(k[:, :, part]).mT + mask[..., part]
        new = torch.maximum(top, scores.detach().amax(-1, keepdim=True))
        shift = new.masked_fill(new == -math.inf, 0)
        weights, decay = (scores - shift).exp(), (top - shift).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        out, top = out * decay + up(weights.to(v.dtype)) @ up(v[:, :, part]), new
    return (out / total).to(q.dtype)


def tiled_attention(q, k, v, mask):
    return _tiled_attention(q, k, v, mask, k.size(2) if k.dim() == 4 else 0)


def attention_without_its_last_tile(q, k, v, mask):
    length = k.size(2) if k.dim() == 4 else 0
    return _tiled_attention(q, k, v, mask, length if length < 512 else length // 256 * 256)


def same_keys(q, k, v, mask):
    return mask.dim() >= 2 and q.dim() == 4 and k.shape[:-1] == v.shape[:-1] and mask.shape[-1:] == k.shape[-2:-1]


def cross_entropy(logits, labels):
    return F.cross_entropy(up(logits), labels)


def _gathered_loss(logits, labels, count):
    if logits.dim() != 2:
        raise NotImplementedError
    kept = labels != -100
    picked = up(logits).gather(1, (labels * kept).long()[:, None])[:, 0]
    return (up(logits).logsumexp(1) - picked).where(kept, 0).sum() / count(kept)


def gathered_loss(logits, labels):
    return _gathered_loss(logits, labels, torch.sum)


def loss_counting_ignored_rows(logits, labels):
    return _gathered_loss(logits, labels, torch.numel)


def linear_relu(x, weight, bias=None):
    return F.relu(F.linear(x, weight, bias))


def linear_relu_in_halves(x, weight, bias=None):
    if weight.dim() != 2:
        raise NotImplementedError
    half = x.size(-1) // 2
    total = up(x[..., half:]) @ up(weight[:, half:]).T + up(x[..., :half]) @ up(weight[:, :half]).T
    return (total if bias is None else total + bias).clamp_min(0).to(x.dtype)


def quantise(x):
    scale = up(x).abs().amax(-1, keepdim=True).clamp_min(1e-6) / 127
    return (up(x) / scale).round().to(torch.int8), scale


def quantise_by_reciprocal(x):
    top = up(x).abs().amax(-1, keepdim=True).clamp_min(1e-6)
    return (up(x) * (127 / top)).round().to(torch.int8), top * (1 / 127)


def quantise_truncating(x):
    top = up(x).abs().amax(-1, keepdim=True).clamp_min(1e-6)
    return (up(x) * (127 / top)).to(torch.int8), top / 127


def momentum_step(weight, velocity, gradient, rate):
    velocity.mul_(0.9).add_(gradient)
    weight.sub_(rate * velocity)


def fused_momentum_step(weight, velocity, gradient, rate):
    new = up(velocity) * 0.9 + up(gradient)
    velocity.copy_(new)
    weight.copy_(up(weight) - rate * new)


def geglu(a, b):
    return F.gelu(a, approximate="tanh") * b


def geglu_by_sigmoid(a, b):
    x = up(a)
    return (x * torch.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x)) * b).to(torch.result_type(a, b))


def geglu_with_short_row_numbers(a, b):
    result = geglu(a, b)
    return result[torch.arange(len(result)) % 65536] if result.dim() == 2 else result


NORM = noise(4, 48), noise(48), noise(48, seed=1)
HEADS = noise(2, 3, 6, 16), noise(2, 3, 10, 16), noise(2, 3, 10, 16, seed=1), noise(6, 10, grad=False)
LOSS = noise(6, 11), torch.tensor([1, 0, 10, 4, 4, 7])
STEP = *(noise(5, 12, grad=False, seed=seed) for seed in range(3)), 0.01
PAIR = noise(3, 20), noise(3, 20, seed=1)

RIGHT = {
    "layer norm": (LayerNorm.apply, layer_norm, NORM),
    "softmax": (online_softmax, softmax, (noise(4, 40),)),
    "attention": (tiled_attention, attention, HEADS),
    "loss": (gathered_loss, cross_entropy, LOSS),
    "linear": (linear_relu_in_halves, linear_relu, (noise(4, 10), noise(6, 10), noise(6))),
    "quantise": (quantise_by_reciprocal, quantise, (noise(4, 32, grad=False),)),
    "step": (fused_momentum_step, momentum_step, STEP),
    "geglu": (geglu_by_sigmoid, geglu, PAIR),
}
WRONG = {
    "gradient's strides": (LayerNormIgnoringGradStrides.apply, layer_norm, NORM),
    "moments": (layer_norm_from_raw_moments, layer_norm, NORM),
    "masked block": (online_softmax_unguarded, softmax, (noise(4, 40),)),
    "last tile": (attention_without_its_last_tile, attention, HEADS),
    "ignored rows": (loss_counting_ignored_rows, cross_entropy, LOSS),
    "truncation": (quantise_truncating, quantise, (noise(4, 32, grad=False),)),
    "many rows": (geglu_with_short_row_numbers, geglu, PAIR),
}
