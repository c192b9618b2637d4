"""Names the layer whose own code made the first fault."""

import itertools
from typing import NamedTuple

from interop.parity.modules import paths
from interop.parity.modules.alignment import Alignment
from interop.parity.modules.pairing import Pairing
from interop.parity.modules.trace import Site
from interop.parity.modules.trial import Findings, Key


class Blame(NamedTuple):
    """Flax's path, which of its calls, and where in the layer."""

    layer: str
    call: int = 0
    where: str = ""

    def describe(self, pairing: Pairing) -> str:
        if not self.layer:
            return f"the module's own code{self.where}"
        counterparts = pairing.layers.get(self.layer, [self.layer])
        theirs = counterparts[self.call % len(counterparts)]
        return self.layer + ("" if theirs == self.layer else f" ({theirs} in PyTorch)") + self.where


def in_forward_pass(findings: Findings, alignment: Alignment, pairing: Pairing) -> Blame:
    key = _first_fault(findings)
    agreed = [site for site in itertools.takewhile(lambda other: other != key, findings) if isinstance(site, Site)]
    last = agreed[-1] if agreed else None
    if not isinstance(key, Site):
        return Blame("", where=f", after {last.layer}" if last else "")
    ran_inside = last is not None and paths.covers(key.layer, last.layer)
    if key.end == "output" and (ran_inside or key._replace(end="input") not in alignment.distant):
        return Blame(key.layer, key.call)
    # The layer's input is already wrong, so the fault lies in the code that led up to it.
    if last is None:
        return Blame("", where=f", before {key.layer}")
    if last.end == "input":
        return Blame(_enclosing(pairing, last.layer, paths.parent(key.layer)), key.call, f", before {key.layer}")
    scope = _enclosing(pairing, paths.parent(last.layer), paths.parent(key.layer))
    return Blame(scope, key.call, f", between {last.layer} and {key.layer}")


def in_backward_pass(findings: Findings, pairing: Pairing) -> Blame:
    key = _first_fault(findings)
    if not isinstance(key, Site):
        for parameter, (user, *_) in pairing.users.items():
            if pairing.gradient_name(parameter) == key:
                sources = pairing.links[user].sources
                return Blame(paths.parent(user), sources.index(parameter) if parameter in sources else 0)
        return Blame("")
    if key.end == "input":
        return Blame(key.layer, key.call)
    return Blame(_enclosing(pairing, paths.parent(key.layer)), key.call, f", where it uses the output of {key.layer}")


def _first_fault(findings: Findings) -> Key:
    return next(key for key, difference in findings.items() if difference.fault)


def _enclosing(pairing: Pairing, path: str, *others: str) -> str:
    """The innermost layer that is or holds all of these. A list of layers has no code."""
    while path and not (callable(pairing.nodes.get(path)) and all(paths.covers(path, other) for other in others)):
        path = paths.parent(path)
    return path
