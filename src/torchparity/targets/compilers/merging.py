"""Many graphs as one, in which each can still be run by itself."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

Function = Callable[..., Sequence[Any]]


class Graph(NamedTuple):
    module: torch.fx.GraphModule
    # Neutral values of the right types and layouts.
    inputs: list[Any]


def label(number: int) -> str:
    """The file that a pack's member claims to come from, so that a compiler's errors name it."""
    return f"pack_member_{number}_"


def mark(graph: torch.fx.Graph, number: int) -> torch.fx.Graph:
    for node in graph.nodes:
        node.meta["stack_trace"] = f'File "{label(number)}", line 1, in forward'
    return graph


def members_named(text: str) -> list[int]:
    lines = [line for line in text.splitlines() if "error" in line.lower() or "required from here" in line]
    return sorted({int(number) for line in lines for number in re.findall(r"pack_member_(\d+)_", line)})


def merge(graphs: list[Graph]) -> tuple[Graph, list[slice]]:
    """The graphs side by side, and where each one's outputs are."""
    merged = torch.fx.Graph()
    copies: list[dict[torch.fx.Node, torch.fx.Node]] = []
    for graph in graphs:
        copies.append({node: merged.node_copy(node) for node in graph.module.graph.find_nodes(op="placeholder")})
        for node in copies[-1].values():
            node.target = node.name
    outputs: list[Any] = []
    places = []
    for number, (graph, copied) in enumerate(zip(graphs, copies)):
        own: Any = merged.graph_copy(mark(graph.module.graph, number), copied)
        places.append(slice(len(outputs), len(outputs) + len(own)))
        outputs += own
    merged.output(tuple(outputs))
    return Graph(torch.fx.GraphModule({}, merged), [item for graph in graphs for item in graph.inputs]), places


def separate(whole: Function, graphs: list[Graph], places: list[slice]) -> list[Function]:
    """A function for each member. The others run on neutral inputs, so whatever goes wrong is this one's doing."""

    def run(number: int, *inputs: Any) -> Sequence[Any]:
        arguments = [item for n, graph in enumerate(graphs) for item in (inputs if n == number else graph.inputs)]
        return whole(*arguments)[places[number]]

    return [partial(run, number) for number in range(len(graphs))]
