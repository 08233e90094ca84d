"""Given to `--import`, this makes a compiler's graphs count as dearer, so that its budget buys fewer of them."""

import os
import pkgutil

from torchparity.targets.compilers.requirements import COMPILERS

if name := os.environ.get("FEWER_GRAPHS_OF"):  # a script imports this too, and needs nothing of it
    compiler = pkgutil.resolve_name(COMPILERS[name].location)
    compiler._costs = compiler._costs._replace(lowering=3 * compiler._costs.graph)
