"""Finding the two neighbouring releases between which a script's outcome changes."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from torchparity.errors import TorchparityError

# Whether the script passes on a release, or None if that release can't tell.
Probe = Callable[[str], bool | None]


class Boundary(NamedTuple):
    good: str
    bad: str
    # The releases between those two, none of which could tell.
    skipped: list[str]
    is_fix: bool
    # Ends that could not be tried, and were taken to be what the user said.
    trusted: list[str]


def parse(text: str) -> Version:
    """Without a local part such as +cpu."""
    try:
        return Version(Version(text).public)
    except InvalidVersion:
        raise TorchparityError(f"{text!r} is not a version, such as 2.6.0 or 2.14.0.dev20261201.") from None


def releases_from(available: Iterable[str], good: str, bad: str, source: str) -> list[str]:
    """From `good` to `bad`, whichever is the older. Pre-releases count only if an end is one."""
    known: dict[Version, str] = {}
    for name in available:
        with suppress(TorchparityError):
            known.setdefault(parse(name), name)
    if not known:
        raise TorchparityError(f"{source} has no release of torch for this machine.")
    ends = {parse(good): good, parse(bad): bad}
    for version, name in ends.items():
        if not min(known) <= version <= max(known):
            span = f"{known[min(known)]} to {known[max(known)]}"
            raise TorchparityError(f"{source} has no torch {name}: its releases go from {span}.")
    known = ends | known
    with_previews = any(end.is_prerelease for end in ends)
    between = [v for v in known if min(ends) <= v <= max(ends) and (with_previews or not v.is_prerelease)]
    return [known[version] for version in sorted(between, reverse=parse(good) > parse(bad))]


def find_boundary(releases: list[str], probe: Probe, announce: Callable[[str], None]) -> Boundary:
    """`releases` starts with the one that is said to be good, and ends with the bad one."""
    first, last = probe(releases[0]), probe(releases[-1])
    if first is not None and first == last:
        verb = "passes" if first else "fails"
        hint = (
            "It must exit non-zero on one of them." if first else "If it needs other packages, name them with --with."
        )
        raise TorchparityError(f"The script {verb} on both {releases[0]} and {releases[-1]}. {hint}")
    trusted = [release for release, passed in ((releases[0], first), (releases[-1], last)) if passed is None]
    if first is False or last is True:
        announce(f"It is the other way round: {releases[-1]} is the good one.")
        releases = releases[::-1]
    good, bad = 0, len(releases) - 1
    skipped: set[int] = set()
    while untried := [number for number in range(good + 1, bad) if number not in skipped]:
        middle = untried[len(untried) // 2]
        outcome = probe(releases[middle])
        if outcome is None:
            skipped.add(middle)
        else:
            good, bad = (middle, bad) if outcome else (good, middle)
    trusted = [release for release in trusted if release in (releases[good], releases[bad])]
    if len(trusted) == 2:
        raise TorchparityError("No release could be tried.")
    is_fix = parse(releases[good]) > parse(releases[bad])
    return Boundary(releases[good], releases[bad], sorted(releases[good + 1 : bad], key=parse), is_fix, trusted)
