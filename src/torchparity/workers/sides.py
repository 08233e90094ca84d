"""The workers on both sides of a comparison: the target's, and those that run CPU eager as the reference."""

import warnings
from collections.abc import Iterable

import torch

from torchparity.settings import Effort, Settings
from torchparity.sources.catalogue import GivenSeeds
from torchparity.sources.given import declare, describe_if_defined, given_seeds
from torchparity.targets.compilers.requirements import COMPILERS
from torchparity.targets.names import BUILT_IN
from torchparity.workers.backend import Backend
from torchparity.workers.loaded_code import LoadedCode, loaded_code
from torchparity.workers.sandbox import Sandbox
from torchparity.workers.worker import Recipe

# What the reference may grow by for calls of real size. The judge repeats a call in float64, and keeps its inputs.
_MEMORY_FOR_REAL_SIZES, _MEMORY_FOR_LARGE_REAL_SIZES = 8 << 30, 32 << 30

# A reference holds every intermediate result, in float64 too.
_MEMORY_FOR_FUNCTIONS = 1 << 30


def _memory_for_variations(settings: Settings) -> int:
    """A variation can ask for an enormous result. The CPU then fails to allocate it, and the case is skipped."""
    return 12 << 30 if settings.large else 900 << 20 if settings.effort is Effort.DEEP else 96 << 20


class Sides:
    """Make it before this process runs any operator or declares a custom one, since the workers are forked from it."""

    def __init__(
        self,
        settings: Settings,
        real_sizes: bool = False,
        users_threads: int | None = None,
        definition: str = "",
        with_fake_kernels: bool = False,
    ) -> None:
        """With `users_threads`, a compiler works as in a user's program: by its public route, with no memory limit.

        `definition` is the file that makes an operator of a user's function.
        """
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        self._imports = settings.imports
        timeout = settings.timeout * (20 if settings.large else 1)
        patience = max(timeout / (3 if settings.effort is Effort.DEEP else 10), 3)
        limits = {False: (_memory_for_variations(settings), patience)}
        if real_sizes:
            limits[True] = _MEMORY_FOR_LARGE_REAL_SIZES if settings.large else _MEMORY_FOR_REAL_SIZES, 10 * timeout
        # By whether they take real sizes. They go without the user's imports, which may replace CPU kernels.
        self._references = {
            key: Sandbox(Recipe("cpu", (), memory, sees_gpus=False), wait) for key, (memory, wait) in limits.items()
        }
        self._definition = definition
        self._fake: Sandbox | None = None
        may_need_gpus = bool(settings.imports) or settings.target not in (*BUILT_IN, *COMPILERS)
        recipe = Recipe(settings.target, settings.imports, None, users_threads or 1, may_need_gpus)
        self._target = Sandbox(recipe, timeout, remember=True)
        self.backend = _backend_for(self._target, settings, as_users_do=users_threads is not None)
        # A target that has no data is itself a check of the fake kernel.
        self._checks_fake_kernels = with_fake_kernels and self.backend.facts.has_data
        self._limits, self._timeout = limits, timeout
        self._references_with_imports: dict[bool, Sandbox] = {}

    def given_seeds(self) -> tuple[GivenSeeds, ...]:
        """The samples that the user's imports gave."""
        return tuple(self._target.run([None], given_seeds)[0]) if self._imports else ()

    def loaded_code(self) -> LoadedCode:
        code: LoadedCode = self._target.run([None], loaded_code)[0]
        return code

    def declare(self, op: str) -> bool:
        """Make a custom operator's schema known to this process. False if the user's imports don't define it."""
        if op.startswith("aten."):
            return True
        (given,) = self.reference(op).run([op], describe_if_defined)
        if isinstance(given, GivenSeeds):
            declare(given)
        return isinstance(given, GivenSeeds)

    def reference(self, op: str, real_sizes: bool = False) -> Sandbox:
        """Only the user's code can run a custom operator on the CPU."""
        if op.startswith("aten."):
            return self._references[real_sizes]
        if not self._references_with_imports:  # all at once: a fork that has our declarations can't load that code
            for key, (memory, wait) in self._limits.items():
                recipe = Recipe("cpu", self._imports, memory)
                if self._definition:  # it may run on a device, whose driver reserves much
                    room = None if self.backend.facts.has_own_memory else _MEMORY_FOR_FUNCTIONS
                    recipe = Recipe("cpu", (*self._imports, self._definition), room)
                self._references_with_imports[key] = Sandbox(recipe, max(wait, self._timeout))
            if self._checks_fake_kernels and self.given_seeds():
                self._fake = Sandbox(Recipe("fake", self._imports), self._timeout, remember=True)
        return self._references_with_imports[real_sizes]

    def fake_backend(self) -> Backend | None:
        """For the fake kernels of custom operators, once `reference` was asked for one. None if they aren't due."""
        return Backend(self._fake) if self._fake else None

    def reference_for_programs(self, ops: Iterable[str] = (), real_sizes: bool = False) -> Sandbox:
        """One that can run all these operators."""
        custom = next((op for op in ops if not op.startswith("aten.")), None)
        return self.reference(custom, real_sizes) if custom else self._references[real_sizes]

    def refresh(self) -> None:
        """Go on in new workers."""
        for sandbox in self._sandboxes():
            sandbox.refresh()

    def close(self) -> None:
        for sandbox in self._sandboxes():
            sandbox.close()

    def _sandboxes(self) -> list[Sandbox]:
        references = [*self._references.values(), *self._references_with_imports.values()]
        return [self._target, *references, *filter(None, [self._fake])]


def _backend_for(sandbox: Sandbox, settings: Settings, as_users_do: bool) -> Backend:
    if sandbox.facts.compiler is None:
        return Backend(sandbox)
    from torchparity.workers.compiler_backend import CompilerBackend  # other targets needn't import these
    from torchparity.workers.route_backend import RouteBackend

    backend = CompilerBackend if sandbox.facts.compiler.has_packs and not as_users_do else RouteBackend
    return backend(sandbox, limits_memory=not (settings.large or as_users_do))
