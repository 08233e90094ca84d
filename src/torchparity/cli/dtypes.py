"""`torchparity dtypes`."""

import click

from torchparity.calls.dtypes import COMMON
from torchparity.calls.operators import is_backward
from torchparity.dtype_matrix.tables import FORMATS, Request
from torchparity.errors import TorchparityError
from torchparity.runs.executor import LocalExecutor
from torchparity.runs.run import make_settings
from torchparity.sources.catalogue import Catalogue, load_catalogue
from torchparity.sources.patterns import is_glob, normalise, select_ops
from torchparity.targets.interpreter import TargetsTorch


@click.command("dtypes")
@click.argument("name", metavar="OP")
@click.option("--target", default="cpu", show_default=True, help="What to compare with CPU eager.")
@click.option("--dtype", "dtypes", multiple=True, metavar="NAME", help="Only these dtypes.  [default: the common 12]")
@click.option("--format", "style", type=click.Choice(list(FORMATS)), default="text", show_default=True)
@click.option("--import", "imports", multiple=True, metavar="MODULE_OR_FILE", help="Import it before the target.")
@click.option("--timeout", default=30.0, metavar="SECONDS", show_default=True, help="A slower call has hung.")
def command(
    name: str, target: str, dtypes: tuple[str, ...], style: str, imports: tuple[str, ...], timeout: float
) -> None:
    """Show which combinations of dtypes OP takes, and where the target and the CPU disagree.

    OP is an overload, or a name such as `add`, which stands for its main overload.
    """
    settings = make_settings(target, dtypes, "quick", 0, timeout, imports, False, None)
    catalogue = load_catalogue(lambda message: click.echo(message, err=True))
    op = None if imports else _main_overload(catalogue, name)
    TargetsTorch(target).set_apart([op] if op else list(catalogue.ops), everything=False)
    with LocalExecutor(settings, 1, "torchparity.dtype_matrix.job:MatrixJob") as executor:
        ready = executor.prepare()
        for given in ready.given:
            catalogue.add(given)
        op = op or _main_overload(catalogue, name)
        (matrix,) = executor.run(iter([Request(op, catalogue.seeds(op), settings.dtypes or COMMON)]))
    click.echo("\n".join(FORMATS[style](matrix, target, ready.torch)))


def _main_overload(catalogue: Catalogue, name: str) -> str:
    if is_glob(name) or "," in name:
        raise TorchparityError(f"Name one operator, and not {name!r}. `torchparity list ops` shows what that matches.")
    wanted = normalise(name).removeprefix("aten.").removeprefix("nn.functional.").replace(".", "_")

    def distance(op: str) -> tuple[object, ...]:
        _, base, overload = op.split(".")
        is_plain = overload in ("Tensor", "default", "self")
        kind = not catalogue.ops[op]["tensors"], base != wanted, is_backward(op), "out" in overload
        return *kind, not is_plain, "Scalar" in overload, overload != "Tensor", len(op), op

    return min(select_ops(catalogue, [name]), key=distance)
