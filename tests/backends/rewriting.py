"""Compilers whose every operator is right alone, and which rewrite several operators wrongly.

`REWRITES` in the environment lists the rewrites that are on; without it, all are. Each compilation adds a line to
the file that `COMPILATIONS` names.
"""

import contextlib
import os

import torch

import torchparity

REWRITES = {}


def rewrite(outer, inner):
    """Registers what is computed for an `outer` operator of an `inner` one, from the inner one's first operand."""
    return lambda function: REWRITES.setdefault(function.__name__, (outer.split(), inner.split(), function))


def _name(node):
    target = getattr(node, "target", "")
    return getattr(target, "__name__", str(target)).partition(".")[0]


class Rewritten(torch.fx.Interpreter):
    def run_node(self, node):
        result = super().run_node(node)
        operand = node.args[0] if node.args and node.op != "output" else None
        for name in os.environ.get("REWRITES", " ".join(REWRITES)).split():
            outer, inner, function = REWRITES[name]
            if _name(node) in outer and _name(operand) in inner:
                args, kwargs = self.fetch_args_kwargs_from_env(node)
                (source, *inner_args), _ = self.fetch_args_kwargs_from_env(operand)
                with contextlib.suppress(RuntimeError, IndexError, TypeError):
                    wrong = function(source, lambda x: node.target(x, *args[1:], **kwargs), *inner_args)  # noqa: B023
                    if wrong is not None and wrong.shape == result.shape:
                        return wrong.to(result.dtype)
        return result


def backend(graph, inputs):
    """For `torch.compile`."""
    if path := os.environ.get("COMPILATIONS"):
        with open(path, "a") as file:
            print(len(graph.graph.nodes), file=file)
    return lambda *inputs: Rewritten(graph, garbage_collect_values=False).run(*inputs)


class Rewriting(torchparity.Compiler):
    def compile(self, graph, inputs):
        return backend(graph, inputs)


@rewrite("transpose", "transpose")
def any_two_transposes_cancel(x, outer, *dims):
    return x


@rewrite("exp", "log")
def exp_undoes_log(x, outer):
    return x


@rewrite("sqrt", "pow")
def root_undoes_square(x, outer, exponent):
    return x if exponent == 2 else None


@rewrite("slice", "slice")
def inner_slice_is_dropped(x, outer, *bounds):
    return outer(x)


@rewrite("amax", "neg")
def negation_moves_past_maximum(x, outer):
    return -outer(x)


@rewrite("cumsum", "flip")
def flip_moves_past_running_sum(x, outer, dims):
    return outer(x).flip(dims)


@rewrite("mul", "add")
def product_skips_a_term(x, outer, other):
    return outer(x) + other if isinstance(other, int | float) else None


@rewrite("mean", "cat")
def mean_of_means(parts, outer, *dim):
    return sum(map(outer, parts)) / len(parts)


@rewrite("reshape view", "permute")
def reshape_ignores_strides(x, outer, dims):
    return outer(x)


@rewrite("relu", "clamp")
def clamp_absorbs_relu(x, outer, *bounds):
    return x.clamp(*bounds)


@rewrite("gelu", "hardtanh")
def gelu_of_a_bounded_value_is_approximated(x, outer, *bounds):
    return torch.nn.functional.gelu(torch.nn.functional.hardtanh(x, *bounds), approximate="tanh")
