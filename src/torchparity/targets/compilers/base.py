"""What a compiler has to provide."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

import torch

from torchparity.calls import torch_internals
from torchparity.calls.capture import capture
from torchparity.calls.signature import signature
from torchparity.calls.torch_internals import Operator
from torchparity.calls.user_model import UserModel
from torchparity.targets.base import Target
from torchparity.targets.compilers import diagnostics, internals, merging
from torchparity.targets.compilers.facts import CompilerFacts, Costs, Mode, Route
from torchparity.targets.compilers.merging import Function, Graph
from torchparity.targets.compilers.model import Model, mode_of
from torchparity.targets.compilers.model_export import ExportableModel
from torchparity.targets.script import source_of


class Listing(NamedTuple):
    suffix: str
    text: str


def trace_numbers(model: Any, example: Any) -> Any:
    # torch.export would fold Python numbers into constants.
    program = torch.fx.symbolic_trace(model)
    *placeholders, call, output = program.graph.nodes
    for node, number in zip([*placeholders, call], [*example, *model(*(type(x)(1) for x in example))]):
        node.meta["val"] = number
    output.args = ((call,),)
    return program


def example_outputs(graph: Any) -> Any:
    # Tracing leaves a result that it knows, such as a size, as a constant.
    return [y.meta["val"] if isinstance(y, torch.fx.Node) else y for y in graph.output_node().args[0]]


def export_for_any_size(model: Any, example: Any) -> Any:
    sizes = [dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in example]
    return torch.export.export(model, example, dynamic_shapes=sizes)


def exported(mode: Mode, definitions: str, compiled: str) -> Route:
    """A route that starts with `torch.export`."""
    if mode is Mode.STATIC:
        return Route(definitions, "torch.export.export(model, example)", compiled)
    start = export_for_any_size if mode is Mode.SYMBOLIC else trace_numbers
    return Route(f"{definitions}\n\n{source_of(start)}", f"{start.__name__}(model, example)", compiled)


class _Sample(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [x + 1]


class Compiler(Target):
    """A target that compiles graphs. A subclass needs only `compile`; packing, reuse and isolation come with it."""

    has_gradients = has_layouts = False
    # It says so when it has no lowering, and any other error is a fault.
    has_every_dtype = True
    #: Dtypes that it cannot take or return.
    missing_dtypes: tuple[str, ...] = ()
    #: A regular expression for the errors by which it says that it has no lowering. NotImplementedError always does.
    no_lowering: str | None = None
    #: If it prints its reasons and doesn't raise them: a regular expression whose first group is one.
    reason_on_stderr: str | None = None
    #: In place of `compile`, a static function from a `torch.export.ExportedProgram` to a function. Scripts hold its
    #: source, and so need no torchparity. It must import for itself whatever it needs but torch.
    load_exported: Callable[[Any], Function] | None = None

    _compiles = True
    # Whether its functions can take and return Python numbers.
    _has_numbers = False
    _refuses_by_aborting = False
    _has_packs = True
    # How many threads the code that its public route generates is for.
    _threads = 1
    _costs = Costs(lowering=15, pack=300, member=50, most_graphs=16)

    def compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Function:
        """Like a `torch.compile` backend: return a function from inputs like these to the graph's outputs."""
        if self.load_exported is None:
            raise NotImplementedError
        return self.load_exported(torch.export.export(graph, tuple(inputs)))

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        """What to apply to each graph first, as `ExportedProgram.run_decompositions` takes it."""
        return {}

    def compile_module(self, model: torch.nn.Module, inputs: Any, symbolic: bool = False) -> Function:
        """Trace and compile one module. The scripts of a subclass call this."""
        graph, constants = self._trace(model, list(inputs), symbolic)
        self._stop_tracing()
        function = self.compile(*graph)
        return lambda *inputs: function(*inputs, *constants)

    def supports(self, op: Operator) -> bool:
        if not torch_internals.is_dispatched(op):
            return self._has_numbers
        return torch.Tag.inplace_view not in op.tags  # a graph's inputs keep their shapes

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One call, compiled by itself through the public route. `check` doesn't come this way."""
        names = [parameter.name for parameter in signature(str(op)).parameters]
        given = dict(zip(names, args)) | kwargs
        tensors = torch_internals.tensors_in([given.get(name) for name in names])
        if not self.has_layouts and not all(x.is_contiguous() and not (x.is_conj() or x.is_neg()) for x in tensors):
            raise NotImplementedError("its tensors have no layouts")
        if not self.supports(op) or (signature(str(op)).is_view and not self.has_layouts):
            raise NotImplementedError("a graph cannot do this to its inputs")
        call = capture(str(op), (), torch_internals.map_tensors(torch.Tensor.cpu, given))
        model = Model(call, not self.has_layouts, self.device)
        inputs = model.inputs(self.place) if model.takes_numbers else [tensor.detach() for tensor in tensors]
        internals.forget_compiled()
        try:
            route = self._route(mode_of(call))
            scope = self._enter_route(route, model.module(), inputs)
            scope["program"] = eval(route.export, scope)
            return model.invoke(eval(route.compile, scope), inputs, self._has_numbers)
        except Exception as error:
            line = diagnostics.summary(error, internals.stderr_so_far(), self.reason_on_stderr)
            if diagnostics.lacks_a_lowering(error, line, self.no_lowering):
                raise NotImplementedError(line) from error
            raise

    def _run_model(self, model: UserModel, tensors: list[torch.Tensor], dynamic: bool) -> list[torch.Tensor]:
        """Take a user's model through the public route, and run it."""
        route = self._route(Mode.SYMBOLIC if dynamic else Mode.STATIC)
        is_exported = route.export != "model"
        exportable = ExportableModel(model, tensors, keeps_weights=is_exported)
        scope = self._enter_route(route, exportable.module, exportable.example)
        scope["program"] = eval(route.export, scope)
        return exportable.invoke(eval(route.compile, scope))

    def _trace(self, model: torch.nn.Module, inputs: list[Any], symbolic: bool = False) -> tuple[Graph, list[Any]]:
        """The graph, and the constant tensors that it takes after the module's inputs."""
        if inputs and not torch.is_tensor(inputs[0]):
            return Graph(trace_numbers(model, inputs), inputs), []
        if "_table" not in vars(self):  # setting this up costs more than a trace
            self._table = self._tracing.enter_context(internals.composites_kept(self.decompositions()))
        module = internals.trace_functional(model, inputs, self._table, symbolic)
        constants = _lift_constants(module)
        return Graph(module, inputs + constants), constants

    @cached_property
    def _tracing(self) -> ExitStack:
        return ExitStack()

    def _stop_tracing(self) -> None:
        vars(self).pop("_table", None)
        self._tracing.close()

    def _lower(self, graph: Graph) -> Any:
        """As much of compiling as is cheap for one graph, so that most failures never reach a pack."""
        return graph

    def _link(self, lowered: list[Any]) -> list[Function]:
        """The rest, for a pack."""
        self._stop_tracing()  # `compile` may trace for itself, and must find torch as it usually is
        if len(lowered) == 1:
            return [self.compile(*lowered[0])]
        whole, places = merging.merge(lowered)
        return merging.separate(self.compile(*whole), lowered, places)

    def _link_cost(self, lowered: Any) -> float:
        """What linking it costs, where a simple graph is 1."""
        return 1

    def _listing(self, graph: Graph, lowered: bool) -> Listing:
        """The code to keep beside a script. Unless `lowered`, it must not run the stage that failed."""
        return Listing(".fx.txt", graph.module.print_readable(print_output=False))

    def _route(self, mode: Mode) -> Route:
        if self.load_exported:
            return exported(mode, source_of(self.load_exported), f"{self.load_exported.__name__}(program)")
        arguments = "program, example, True" if mode is Mode.SYMBOLIC else "program, example"
        return Route("", "model", f"target.compile_module({arguments})")

    def _enter_route(self, route: Route, model: torch.nn.Module, example: list[Any]) -> dict[str, Any]:
        """The names that a script has when it comes to the route's expressions."""
        self._stop_tracing()
        scope = {"__name__": "route", "torch": torch, "target": self, "model": model, "example": tuple(example)}
        exec(route.definitions, scope)
        return scope

    def _warm_up(self) -> None:
        """Load all that compiling needs, once, in the process that workers are forked from."""
        torch_internals.load_lazy_modules()
        torch.export.export(_Sample(), (torch.ones(3),)).run_decompositions({})
        if self.load_exported:
            internals.remember_composite_operators()
            self.load_exported(torch.export.export(_Sample(), (torch.ones(3),)))
        self._lower(self._trace(_Sample(), [torch.ones(3)])[0])

    def _keep_files_in(self, folder: str) -> None:
        """Those of this process, and of the tools that it starts."""
        os.environ["TMPDIR"] = tempfile.tempdir = folder

    def _facts(self, versions: str, setup: tuple[str, ...]) -> CompilerFacts:
        """`setup` is what each script starts with."""
        routes = {mode: self._route(mode) for mode in Mode}
        routes = {
            mode: r._replace(definitions="\n".join([*setup, r.definitions]).strip()) for mode, r in routes.items()
        }
        merges = type(self)._link is Compiler._link
        is_given_graphs = type(self)._route is Compiler._route and not self.load_exported
        abilities = self.has_layouts, self._has_numbers, self._has_packs, is_given_graphs
        rewritten = internals.names_that_dynamo_rewrites()
        return CompilerFacts(*abilities, self._costs, merges, self._refuses_by_aborting, routes, versions, rewritten)


class TracingOnly(Compiler):
    """Runs the graph that a subclass of `Compiler` would be given."""

    def compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Function:
        return graph


def _lift_constants(module: torch.fx.GraphModule) -> list[Any]:
    graph = module.graph
    constants: list[Any] = []
    for node in graph.find_nodes(op="get_attr"):
        with graph.inserting_before(next(other for other in graph.nodes if other.op != "placeholder")):
            lifted = graph.placeholder(f"constant{len(constants)}")
        lifted.meta.update(node.meta)
        constants.append(getattr(module, node.target))
        node.replace_all_uses_with(lifted)
        graph.erase_node(node)
    if constants:
        module.recompile()
    return constants
