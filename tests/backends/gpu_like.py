"""A function target that computes as a GPU legally does. Any finding on it is a false alarm.

Its math functions are as far from the correctly rounded result as the CUDA C Programming Guide's appendix on
mathematical functions allows. The other operators are built from those, in float32 for halves, and sum as a tree.
"""

import collections
import functools
import math

import legal
import mpmath
import torch

KERNELS = collections.defaultdict(list)
# The largest error in ULPs, in float32 and in float64.
ULPS = {
    "acos": (2, 2), "acosh": (4, 3), "asin": (2, 2), "asinh": (3, 3), "atan": (2, 2), "atan2": (3, 2), "atanh": (3, 2),
    "cos": (2, 2), "cosh": (2, 1), "erf": (2, 2), "erfc": (4, 5), "erfinv": (2, 5), "exp": (2, 1), "exp2": (2, 1),
    "expm1": (1, 1), "hypot": (3, 2), "lgamma": (6, 4), "log": (1, 1), "log10": (2, 1), "log1p": (1, 1), "log2": (1, 1),
    "pow": (4, 2), "rsqrt": (2, 1), "sin": (2, 2), "sinh": (3, 2), "tan": (4, 2), "tanh": (2, 1),
}  # fmt: skip
WITHIN_ONE = ("cos", "erf", "sin", "tanh")


def run(op, args, kwargs):
    return legal.run(op, args, kwargs, KERNELS)


def library(name, *args):
    """The math function, off by a number of ULPs that its result's bits decide."""
    dtype = torch.result_type(*args) if len(args) > 1 else args[0].dtype
    exact = getattr(torch, name)(*(x.double() if torch.is_tensor(x) else x for x in args)).to(dtype)
    # In float64 the CPU's own result takes up one ULP.
    most, word = (ULPS[name][0], torch.int32) if dtype == torch.float32 else (ULPS[name][1] - 1, torch.int64)
    bits = exact.view(word)
    moved = (bits + (bits // 3 + bits // 1021) % (2 * most + 1) - most).view(dtype)
    if name in WITHIN_ONE:  # far out, erf and tanh return their limits
        moved = moved.clamp(-1, 1).where(args[0].abs() < 10, exact) if name in ("erf", "tanh") else moved.clamp(-1, 1)
    is_ordinary = (exact.abs() > 2 * torch.finfo(dtype).tiny) & exact.isfinite() & moved.isfinite()
    is_ordinary &= args[-1] != 0  # the results at 0 are documented exactly
    return moved.where(is_ordinary, exact)


erf, exp, expm1, log, log1p, rsqrt, sin, tanh = (
    functools.partial(library, name) for name in "erf exp expm1 log log1p rsqrt sin tanh".split()
)


def kernel(families, *names):
    """Register `function(*arguments)`, which gets the arguments of these names and returns the results, or None."""

    def register(function):
        @legal.in_the_accumulator
        def compute(call):
            arguments = [call.get(name) for name in names]
            if any(isinstance(argument, complex) for argument in arguments):
                return None
            result = function(*arguments)
            return [result] if torch.is_tensor(result) else result

        for family in families.split():
            KERNELS[family].append(compute)
        return function

    return register


for function_name in ULPS.keys() - {"atan2", "hypot", "pow"}:
    kernel(function_name, "self")(functools.partial(library, function_name))
kernel("atan2", "self", "other")(functools.partial(library, "atan2"))
kernel("hypot", "self", "other")(functools.partial(library, "hypot"))


@kernel("pow", "self", "exponent")
def power(x, exponent):
    return library("pow", x, exponent) if torch.is_tensor(x) and torch.is_tensor(exponent) else None


# Activations


@kernel("sigmoid special_expit", "self")
def sigmoid(x):
    return 1 / (1 + exp(-x))


@kernel("silu", "self")
def silu(x):
    return x / (1 + exp(-x))


@kernel("silu_backward", "grad_output", "self")
def silu_backward(grad, x):
    return grad * sigmoid(x) * (1 + x * (1 - sigmoid(x)))


@kernel("glu", "self", "dim")
def glu(x, dim):
    first, second = x.chunk(2, dim)
    return first * sigmoid(second)


@kernel("special_ndtr", "self")
def normal_cdf(x):
    return (1 + erf(x * math.sqrt(0.5))) / 2


def gelu_tanh(x):
    return tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))


@kernel("gelu", "self", "approximate")
def gelu(x, approximate):
    return 0.5 * x * (1 + gelu_tanh(x)) if approximate == "tanh" else x * normal_cdf(x)


@kernel("gelu_backward", "grad_output", "self", "approximate")
def gelu_backward(grad, x, approximate):
    if approximate != "tanh":
        return grad * (normal_cdf(x) + x * (exp(-0.5 * x * x) / math.sqrt(2 * math.pi)))
    inner, slope = gelu_tanh(x), math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * (x * x))
    return grad * (0.5 * (1 + inner) + 0.5 * x * (1 - inner * inner) * slope)


@kernel("mish", "self")
def mish(x):
    return x * tanh(log1p(exp(x)))


@kernel("mish_backward", "grad_output", "self")
def mish_backward(grad, x):
    gate = tanh(log1p(exp(x)))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


@kernel("softplus", "self", "beta", "threshold")
def softplus(x, beta, threshold):
    return x.where(x * beta > threshold, log1p(exp(x * beta)) / beta)


@kernel("softplus_backward", "grad_output", "self", "beta", "threshold")
def softplus_backward(grad, x, beta, threshold):
    power = exp(x * beta)
    return grad.where(x * beta > threshold, grad * power / (power + 1))


@kernel("elu", "self", "alpha", "scale", "input_scale")
def elu(x, alpha, scale, input_scale):
    return torch.where(x >= 0, x * scale, expm1(x * input_scale) * (alpha * scale))


@kernel("log_sigmoid log_sigmoid_forward", "self")
def log_sigmoid(x):
    return x.clamp(max=0) - log1p(exp(-x.abs()))


@kernel("hardsigmoid", "self")
def hardsigmoid(x):
    return (x + 3).clamp(0, 6) * (1 / 6)


@kernel("hardswish", "self")
def hardswish(x):
    return x * (x + 3).clamp(0, 6) * (1 / 6)


@kernel("hardsigmoid_backward", "grad_output", "self")
def hardsigmoid_backward(grad, x):
    return (grad * (1 / 6)).where((x > -3) & (x < 3), 0) if x.isfinite().all() else None


@kernel("tanh_backward", "grad_output", "output")
def tanh_backward(grad, y):
    return grad * (1 - y.double() ** 2).to(y.dtype)  # a fused multiply-add


# Other pointwise formulas


@kernel("div", "self", "other", "rounding_mode")
def divided_by_a_number(x, other, mode):
    return (
        x * (1 / torch.tensor(other, dtype=x.dtype))
        if type(other) is float and 1e-9 < other < 1e9 and not mode
        else None
    )


@kernel("add", "self", "other", "alpha")
def fused_multiply_add(x, other, alpha):
    return x.double() + alpha * other.double() if torch.is_tensor(other) and type(alpha) is not bool else None


@kernel("logaddexp", "self", "other")
def logaddexp(x, y):
    return x.where(x.isinf() & (x == y), torch.maximum(x, y) + log1p(exp(-(x - y).abs())))


@kernel("xlogy", "self", "other")
def xlogy(x, y):
    return (x * log(y)).where((x != 0) | y.isnan(), 0) if torch.is_tensor(x) and torch.is_tensor(y) else None


@kernel("logit", "self", "eps")
def logit(x, eps):
    return log(x / (1 - x)) if eps is None else None


@kernel("sinc", "self")
def sinc(x):
    return (sin(math.pi * x) / (math.pi * x)).where(x != 0, 1)


def exactly(function, x):
    """For functions that the CPU gets right to only seven or ten digits in float64."""
    if x.dtype != torch.float64 or x.numel() > 64 or not ((x > 0.01) & (x < 100)).all():
        return None
    with mpmath.workdps(30):
        return x.clone(memory_format=torch.contiguous_format).apply_(lambda value: float(function(value)))


kernel("special_bessel_j0", "self")(functools.partial(exactly, mpmath.j0))
kernel("special_bessel_y1", "self")(functools.partial(exactly, functools.partial(mpmath.bessely, 1)))
kernel("polygamma", "n", "self")(lambda n, x: exactly(functools.partial(mpmath.psi, 1), x) if n == 1 else None)


# Reductions


def tree_sum(x, dims):
    """Keeps the dimensions. Halves are added to each other, as the threads of a block add theirs."""
    dims = sorted({dim % max(x.dim(), 1) for dim in ([dims] if isinstance(dims, int) else dims or range(x.dim()))})
    if not x.dim():
        return x
    terms = x.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
    while len(terms) > 1:
        half = len(terms) // 2
        terms = torch.cat([terms[:half] + terms[half : 2 * half], terms[2 * half :]])
    return terms.reshape([1 if dim in dims else size for dim, size in enumerate(x.shape)])


kernel("sum", "self", "dim")(tree_sum)
kernel("nansum", "self", "dim")(lambda x, dims: tree_sum(x.masked_fill(x.isnan(), 0), dims))


@kernel("mean", "self", "dim")
def mean(x, dims):
    total = tree_sum(x, dims)
    return total * (total.numel() / x.numel())


@kernel("var_mean", "self", "dim", "correction", "unbiased")
def variance_and_mean(x, dims, correction, unbiased):
    """In two passes, so the variance of a constant row is the square of its mean's rounding error."""
    centre = mean(x, dims)
    correction = (1 if unbiased is None else int(unbiased)) if correction is None else correction
    return [tree_sum((x - centre) ** 2, dims) / max(x.numel() // centre.numel() - correction, 0), centre]


kernel("var", "self", "dim", "correction", "unbiased")(lambda *args: variance_and_mean(*args)[0])
kernel("std", "self", "dim", "correction", "unbiased")(lambda *args: variance_and_mean(*args)[0].sqrt())


@kernel("linalg_vector_norm", "self", "ord", "dim")
def norm(x, order, dims):
    return tree_sum(x * x, dims).sqrt() if order == 2 else tree_sum(x.abs(), dims) if order == 1 else None


@kernel("logsumexp", "self", "dim")
def logsumexp(x, dims):
    largest = x.amax(dims, keepdim=True)
    largest = largest.masked_fill(largest.isinf(), 0)
    return log(tree_sum(exp(x - largest), dims)) + largest


@kernel("cumsum", "self", "dim")
def scan(x, dim):
    sums, step = x.movedim(dim, 0), 1
    while step < len(sums):
        sums, step = torch.cat([sums[:step], sums[step:] + sums[:-step]]), 2 * step
    return sums.movedim(0, dim)


@kernel("_softmax softmax", "self", "dim")
def softmax(x, dim):
    powers = exp(x - x.amax(dim, keepdim=True))
    return powers / tree_sum(powers, dim)


@kernel("_log_softmax log_softmax", "self", "dim")
def log_softmax(x, dim):
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - log(tree_sum(exp(shifted), dim))


@kernel("_softmax_backward_data", "grad_output", "output", "dim")
def softmax_backward(grad, y, dim):
    return y * grad - y * tree_sum(y * grad, dim)


@kernel("_log_softmax_backward_data", "grad_output", "output", "dim")
def log_softmax_backward(grad, y, dim):
    return grad - exp(y) * tree_sum(grad, dim)


@kernel("layer_norm native_layer_norm", "input", "normalized_shape", "weight", "bias", "eps")
def layer_norm(x, shape, weight, bias, eps):
    if not all(tensor is None or tensor.isfinite().all() for tensor in (weight, bias)):
        return None
    variance, centre = variance_and_mean(x, list(range(-len(shape), 0)), 0, None)
    scale = rsqrt(variance + eps)
    return [(x - centre) * scale * (1 if weight is None else weight) + (0 if bias is None else bias), centre, scale]


@kernel("mse_loss", "self", "target", "reduction")
def mse_loss(x, target, reduction):
    losses = (x - target) ** 2
    return losses if reduction == 0 else (mean if reduction == 1 else tree_sum)(losses, None)


# Products


def product(left, right):
    """With the inner dimension split between two blocks."""
    half = left.size(-1) // 2
    return left[..., half:] @ right[..., half:, :] + left[..., :half] @ right[..., :half, :]


kernel("mm bmm", "self", "mat2")(product)
kernel("mv", "self", "vec")(lambda matrix, vector: product(matrix, vector[:, None]))
kernel("dot", "self", "tensor")(lambda first, second: tree_sum(first * second, 0))


@kernel("addmm", "self", "mat1", "mat2", "beta", "alpha")
def addmm(x, left, right, beta, alpha):
    return alpha * product(left, right) + (beta * x if beta else 0)
