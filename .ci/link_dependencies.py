"""Usage: python link_dependencies.py WHEEL FOLDER [EXTRA]

Fill FOLDER with links to the installed files of what a wheel requires, directly or not, and of
nothing else. That gives in seconds the packages that pip would put into an empty environment.
"""

import sys
from importlib.metadata import Distribution, distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement


def required_by(root: Distribution, extra: str = "") -> list[Distribution]:
    found: dict[str, Distribution] = {}
    visited: set[tuple[str, str]] = set()
    unvisited = [(root, extra)]  # a package, and one of its extras or none
    while unvisited:
        package, extra = unvisited.pop()
        if (package.name, extra) in visited:
            continue
        visited.add((package.name, extra))
        for requirement in map(Requirement, package.requires or []):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                needed = distribution(requirement.name)
                found[needed.name] = needed
                unvisited += [(needed, x) for x in ("", *requirement.extras)]
    return list(found.values())


def link(package: Distribution, folder: Path) -> None:
    """File by file, since several packages may share a folder such as `hydra_plugins`."""
    for file in package.files or []:
        path = folder / file
        if ".." not in file.parts and not path.is_symlink():  # commands lie outside, in `bin`
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(file.locate())


if __name__ == "__main__":
    wheel, folder, *extra = sys.argv[1:]
    [root] = distributions(path=[wheel])
    for package in required_by(root, *extra):
        link(package, Path(folder))
