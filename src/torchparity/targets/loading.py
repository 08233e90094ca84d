"""From a target's name to the target and the facts that other processes need of it; and which names are usable."""

import inspect
import pkgutil
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

import torch

from torchparity.calls import torch_internals
from torchparity.calls.call import Call
from torchparity.errors import TorchparityError, unknown
from torchparity.targets.base import Target
from torchparity.targets.compilers import requirements
from torchparity.targets.compilers.facts import CompilerFacts
from torchparity.targets.device import Device
from torchparity.targets.function import Function
from torchparity.targets.importing import import_source, import_user_code, is_file
from torchparity.targets.interpreter import PREFIX
from torchparity.targets.names import BUILT_IN, COMPILE, DEVICES, OWN_DEVICES, device_of, installed_targets
from torchparity.targets.python import OtherPython
from torchparity.targets.script import Harness, Script
from torchparity.torch_versions import OLDEST, require_torch

if TYPE_CHECKING:
    from torchparity.targets.compilers.base import Compiler


@dataclass(frozen=True)
class TargetFacts:
    """What a target can do. Other processes go by these, and never by its name or class."""

    name: str
    device: str
    has_data: bool
    has_gradients: bool
    exact_strides: bool
    script: Script
    harness: type[Harness] = Harness
    # Whether its tensors lie on a mesh of ranks.
    has_placements: bool = False
    missing_dtypes: frozenset[str] = frozenset()
    # Whether a program's gradients can be compared.
    trains: bool = True
    # For the backend that drives it.
    compiler: CompilerFacts | None = None
    # Whether its inputs keep their strides, offsets and shared storages.
    has_layouts: bool = True
    has_every_dtype: bool = False
    # How many devices the jobs of a run can be spread over.
    devices: int = 1

    @property
    def has_own_memory(self) -> bool:
        """Whether tensors are copied to it and back, as for a GPU."""
        return self.device.partition(":")[0] not in ("cpu", "meta")

    @property
    def takes_cpu_tensors(self) -> bool:
        """Whether some of a call's tensors can stay on the CPU while the others are elsewhere."""
        return self.has_own_memory and self.compiler is None

    @property
    def may_skip_roundings(self) -> bool:
        """A compiler keeps a value in a wider register although the program casts it."""
        return self.compiler is not None

    def has_gradients_of(self, call: Call) -> bool:
        return self.trains if call.callee else self.has_gradients

    @property
    def can_run_inline(self) -> bool:
        """Whether `Target.run` gives a call's real result at once, so that it can run inside a user's program."""
        return self.has_data and not (self.has_placements or self.compiler or self.name.startswith(PREFIX))


def load_target(name: str, imports: tuple[str, ...] = (), threads: int = 1) -> tuple[Target, TargetFacts]:
    if provider := OWN_DEVICES.get(device_of(name).partition(":")[0]):
        imports = (provider, *imports)
    setup = tuple(line for module in imports for line in import_source(module, import_user_code(module)))
    target, own_setup = _resolve(name)
    made = (*own_setup, "target = target()") if own_setup else ()
    script = target.script() or Script(
        made,
        function="lambda *args, **kwargs: target.run(op, args, kwargs)",
        place="target.place",
        context="target.context()",
        fetch="target.fetch" if type(target).place is not Target.place else None,
    )
    if target.has_layouts and target.has_data and not _has_views(target):
        target.has_layouts = False
    script = replace(script, setup=tuple(dict.fromkeys(setup + script.setup)), has_layouts=target.has_layouts)
    abilities = target.has_data, target.has_gradients, target.exact_strides
    facts = TargetFacts(name, target.device, *abilities, script, target._harness, target._has_placements)
    facts = replace(
        facts,
        trains=target.has_gradients or target._trains,
        has_layouts=target.has_layouts and not target._has_placements,
        has_every_dtype=target.has_every_dtype,
        devices=target._devices,
    )
    if target._compiles:
        if not name.startswith(COMPILE):  # that one is reached only by torch's public route
            require_torch("compilers", f"The target {name}")
        compiler = cast("Compiler", target)
        compiler._threads, needed = threads, () if compiler.load_exported else made
        about = compiler._facts(requirements.versions(name.partition(":")[0]), tuple(dict.fromkeys(setup + needed)))
        facts = replace(facts, missing_dtypes=frozenset(compiler.missing_dtypes), compiler=about)
    return target, facts


def _has_views(target: Target) -> bool:
    """Whether a view of a wrapper shares its storage. If not, every view and every write would look like a fault."""
    if type(target).place is Target.place or isinstance(target, Device) or target._compiles:
        return True
    try:
        with target.context():
            flat = target.place(torch.ones(2))
    except Exception:  # each case will say so
        return True
    try:
        identity = torch_internals.storage_identity
        return not torch_internals.is_wrapper(flat) or identity(flat.as_strided((1,), (1,), 1)) == identity(flat)
    except Exception:
        return False


def _resolve(name: str) -> tuple[Target, tuple[str, ...]]:
    if name in BUILT_IN:
        require_torch(name if name in OLDEST else "core", f"The target {name}")
        return pkgutil.resolve_name(BUILT_IN[name][0])(), ()
    if name.startswith(PREFIX):  # by now this process is that interpreter
        return OtherPython(), ()
    if name in requirements.COMPILERS or name.startswith("inductor:"):
        return _compiler(*name.split(":", 1)), ()
    if name.startswith(COMPILE):
        return _dynamo_backend(name.removeprefix(COMPILE)), ()
    module, colon, attribute = name.rpartition(":")
    if colon and not attribute.isdigit():
        return _from_user_code(module, attribute)
    if is_file(name):
        raise TorchparityError(f"Name the function in the file too, as in {name}:run.")
    installed = installed_targets()
    if name in installed:
        return _from_user_code(installed[name].module, installed[name].attr or "")
    try:
        device = torch.device(name)
    except RuntimeError:
        private = {torch_internals.private_backend_name()} - {"privateuseone"}
        hint = "For a device that a package registers, add --import PACKAGE."
        known = [*BUILT_IN, *requirements.COMPILERS, *DEVICES, *OWN_DEVICES, *installed, *private]
        raise unknown("target", name, known, hint) from None
    return _resolve(device.type) if device.type in BUILT_IN else (Device(name), ())


def _compiler(name: str, *device: str) -> Target:
    require_torch("compilers", f"The target {name}")
    requirements.require(name)
    try:
        compiler: Target = pkgutil.resolve_name(requirements.COMPILERS[name].location)(*device)
    except (ImportError, AttributeError) as error:
        raise TorchparityError(
            f"The target {name} cannot use {requirements.versions(name)} with torch {torch.__version__}: {error}. "
            f"Try pip install --upgrade {' '.join(requirements.COMPILERS[name].distributions)}"
        ) from error
    return compiler


def _dynamo_backend(name: str) -> Target:
    from torchparity.targets.compilers import dynamo, internals  # other targets needn't import these

    source, colon, attribute = name.rpartition(":")
    if colon:
        function, setup = _find_in_user_code(source, attribute)
        return dynamo.Dynamo(function, "target", setup)
    if is_file(name):
        raise TorchparityError(f"Name the function in the file too, as in {COMPILE}{name}:backend.")
    if name not in (registered := internals.dynamo_backends()):
        raise unknown("torch.compile backend", name, registered, "If a package registers it, add --import PACKAGE.")
    return dynamo.Dynamo(name, repr(name))


def _find_in_user_code(source: str, attribute: str) -> tuple[Any, tuple[str, ...]]:
    """A function or class, and the statements that bind it to `target` in a script."""
    module = import_user_code(source)
    found: Any = getattr(module, attribute, None) if attribute.isidentifier() else None
    if not callable(found):
        raise unknown(
            f"function of {source}:", attribute, [key for key, item in vars(module).items() if callable(item)]
        )
    return found, import_source(source, module, attribute)


def _from_user_code(source: str, attribute: str) -> tuple[Target, tuple[str, ...]]:
    found, setup = _find_in_user_code(source, attribute)
    if isinstance(found, type) and issubclass(found, Target):
        try:
            return found(), setup
        except Exception as error:
            raise TorchparityError(f"{source}:{attribute}() raised {type(error).__name__}: {error}") from error
    try:
        inspect.signature(found).bind("op", "args", "kwargs")
    except TypeError:
        raise TorchparityError(f"{source}:{attribute} must take three arguments: (op, args, kwargs).") from None
    except ValueError:
        pass  # a built-in function doesn't say what it takes
    return Function(found, setup), setup


def describe_targets(imports: tuple[str, ...]) -> list[tuple[str, str, str]]:
    """Rows of name, state and description."""
    for module in imports:
        import_user_code(module)
    rows = [(name, "usable", description) for name, (_, description) in BUILT_IN.items()]
    for name, compiler in requirements.COMPILERS.items():
        missing = requirements.what_is_missing(name)
        state, detail = ("unavailable", missing) if missing else ("usable", requirements.versions(name))
        rows.append((name, state, f"{compiler.description}; {detail}"))
    for name in (*DEVICES, *{torch_internals.private_backend_name()} - {"privateuseone", *OWN_DEVICES}):
        available = getattr(getattr(torch, name, None), "is_available", bool)()
        rows.append((name, "usable" if available else "unavailable", f"a device of torch {torch.__version__}"))
    rows.append(("ocl", *_describe_ocl()))
    rows += [(name, "installed", entry.value) for name, entry in installed_targets().items()]
    rows.append(("compile:BACKEND", "usable", "a torch.compile backend, by its name or as FILE.py:FUNCTION"))
    rows.append(("python:PATH", "usable", "CPU eager in another interpreter, with its own torch"))
    return [*rows, ("FILE.py:FUNCTION", "usable", "your function(op, args, kwargs); also MODULE:FUNCTION")]


def _describe_ocl() -> tuple[str, str]:
    what = "torchparity's OpenCL device"
    if not find_spec("pyopencl"):
        return "unavailable", f"{what}; needs pyopencl: {requirements.install_command('ocl')}"
    try:
        import_user_code(OWN_DEVICES["ocl"])
    except TorchparityError as error:  # torch has room for one such device
        return "unavailable", f"{what}; {error}"
    if not torch.get_device_module("ocl").is_available():
        return "unavailable", f"{what}; needs an OpenCL driver, such as {requirements.install_command('ocl-cpu')}"
    return "usable", what
