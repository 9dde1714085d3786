"""The checks of a port against a PyTorch reference. None of them may overrule another's failure.

The first compares every layer in the models' own types. The others compare the output of a run
without hooks, every layer again in float32 or by its limits, and the gradients.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import count

import numpy as np
import torch

from tensormatch.check.criteria.baseline import Rounding
from tensormatch.core.dtypes import dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.progress import progress_bar
from tensormatch.core.words import counted
from tensormatch.kernels.inputs import raised
from tensormatch.models.matching.accounting import require_accounted, require_like_other_layers
from tensormatch.models.matching.blame import Blame, Fault
from tensormatch.models.matching.findings import Findings, names_of
from tensormatch.models.matching.judging import is_explicit
from tensormatch.models.matching.mixed import SAVED_FINE, fine_sites
from tensormatch.models.matching.precision import FLOAT32, Precision, coarsest, precision_of
from tensormatch.models.matching.sites import Place, Site
from tensormatch.models.replay import backward, partners, rechecking
from tensormatch.models.replay.arithmetic import NUDGE
from tensormatch.models.replay.precisions import HALF, Twins, ways_for
from tensormatch.models.replay.rounds import Rounds, Ways
from tensormatch.models.replay.running import Reference, Run
from tensormatch.models.replay.visitors import Port
from tensormatch.models.request import NO_MODULES, Request
from tensormatch.models.runtimes.torch_calls import float_type, modules_of
from tensormatch.models.runtimes.torch_modules import has_compiled_parts
from tensormatch.models.runtimes.torch_quantized import unquantized_weights
from tensormatch.models.traces.keys import Key
from tensormatch.models.traces.trace import Trace
from tensormatch.report.layers import module_in_words
from tensormatch.report.words import number

Sites = list[Site]
_ONLY_WIDE = "this shows only in float32, with the weights of both rounded alike"


def compare(request: Request, trace: Trace) -> Findings:
    """``trace`` has what the port computed."""
    with _progress(request.reference.root) as progress:
        checks = _Checks(request, trace, progress)
        findings = checks.layers()
        checks.end_to_end(findings)
        if request.grad:
            checks.gradients(findings)
        checks.fine_layers(findings)
        findings.unchecked = _why_no_recheck(request, findings.precision)
        is_due = findings.precision.is_half and not is_explicit(request.judge.options)
        if request.recheck == "float32" or (is_due and not findings.unchecked):
            checks.in_float32(findings, forced=request.recheck == "float32")
            if request.grad and not (findings.faults or findings.unchecked):
                checks.gradients_in_float32(findings, forced=request.recheck == "float32")
    return findings


def _why_no_recheck(request: Request, precision: Precision) -> str | None:
    if request.port.root is None:
        return NO_MODULES
    if request.recheck is None:
        return "recheck=None"
    is_coarse = precision.quantized and precision.quantized.inputs and request.recheck == "auto"
    return "the port quantizes its activations" if is_coarse else None


@contextmanager
def _progress(root: torch.nn.Module) -> Iterator[Callable[[], None]]:
    """A function to call after each module. How many runs it takes is unknown: each fills a bar."""
    total, done = sum(1 for _ in root.modules()), count(1)
    with progress_bar("replaying") as advance:
        yield (lambda: advance(next(done) % total, total)) if advance else (lambda: None)


class _Checks:
    def __init__(self, request: Request, trace: Trace, progress: Callable[[], None]) -> None:
        self.trace, self.judge, self.progress = trace, request.judge, progress
        self.actual, self.port_root = request.port.beside(request.reference), request.port.root
        self.reference = Reference(*request.reference)
        own = float_type(self.reference.root)
        precision = precision_of(trace, own and dtype_of(own))
        self.port = Port(trace, precision, self.judge, any_order=request.any_order)
        self.input_type = request.reference.input_type(request.port)
        self.twins: Twins = {}

    @property
    def ways(self) -> Ways:
        return ways_for(self.reference, self.port.precision, self.input_type, self.twins)

    def layers(self) -> Findings:
        """Reading every weight takes long, so a right port is first tried without their help."""
        self._pair(self._partners(list(modules_of(self.reference.root)), {}))
        rounds = self._rounds(self.port, self.ways)
        run = rounds.search()
        if self.port_root is not None and not self._is_right(run, rounds):
            by_names = self.port.partners
            self._pair(self._by_weights(run.sites))
            if self.port.precision.is_half or self.port.precision.quantized:
                self.twins = self._alike[1].twins
                rounds.ways = self.ways
            paths = _order(run.sites)
            if any(by_names.get(path) != self.port.partners.get(path) for path in paths):
                rounds = self._rounds(self.port, self.ways)
                run = rounds.search()
        run = rounds.settled(run)
        require_like_other_layers(run.sites, self.trace, self.port.judge)
        require_accounted(run.sites, self.trace, self.port.judge)
        faults = self._faults(run, rounds.chooser.parted)
        wiped = {site.place: site for site in rounds.compensated if _is_wiped_out(site)}
        sites = [wiped.get(site.place, site) for site in run.sites]
        findings = Findings(sites, self.trace, self.port.precision, faults, run.opaque)
        findings.add(Fault(site.owner, site) for site in wiped.values())
        findings.flips = rounds.chooser.imposed
        if folded := [site for site in rounds.compensated if site.place not in wiped]:
            values = counted(len(folded), "value")
            findings.notes.append(
                f"later modules make up for a difference in {values}, such as "
                f"{folded[0].place}, as they do for folded weights"
            )
        return findings

    def end_to_end(self, findings: Findings) -> None:
        """Hooks can prevent a faulty fusion, and a given tolerance is meant for the output too."""
        explicit = is_explicit(self.judge.options)
        bare = self.trace.unobserved or self.trace
        if findings.faults or bare.outputs is None or (not explicit and self._repeats(bare)):
            return
        outputs = Trace(bare.store, outputs=bare.outputs, choices=bare.choices)
        port = replace(self.port, trace=outputs, partners={})
        sites = self._rounds(port, self.ways).settled().sites
        remark = "each layer is right by itself, but not the output of the whole run"
        if bare is not self.trace:
            remark = "it is right while its layers are watched, but not as you run it"
        findings.add([Fault("", site, remark=remark) for site in sites if site.failed][:1])

    def fine_layers(self, findings: Findings) -> None:
        """What a port computes wholly in float32 gets no room for its coarser parts."""
        precision, trace = self.port.precision, self.trace
        is_mixed = self.port_root is None and (precision.is_half or precision.quantized)
        if not is_mixed or float_type(self.reference.root) in HALF:
            return
        if not any(site.sources for site in fine_sites(findings.sites, trace, precision)):
            return
        ways = ways_for(self.reference, FLOAT32, self.input_type, {})
        port = replace(self.port, precision=FLOAT32)
        sites = Rounds(self.reference, port, ways, self.progress, precision.noise).settled().sites
        faults = Blame(sites, trace).faults(set(sites) - fine_sites(sites, trace, precision))
        remark = "the port computes this part in float32" if trace.has_flow else SAVED_FINE
        findings.add(fault._replace(remark=remark) for fault in faults)

    def in_float32(self, findings: Findings, forced: bool) -> None:
        """With ``forced``, nothing excuses a failure, and an exception is let through."""
        try:
            trace, sites = self._widened()
        except Exception as error:  # The models' own code runs here, in a type that it may refuse.
            if forced:
                raise
            findings.unchecked = f"it raised {raised(error)}"
            return
        excused = {} if forced else self._excuses(sites, findings)
        # The first check has compared the inputs, which each model gets in its own type.
        given = [site for site in sites if site.place.kind == "input" and not site.place.key.module]
        faults = Blame(sites, trace).faults(ignoring={*excused, *given})
        excused = {site: why for site, why in excused.items() if site not in given}
        findings.add(fault._replace(remark=_ONLY_WIDE) for fault in faults)
        if excused:
            site, why = next(iter(excused.items()))
            places = counted(len({each.owner for each in excused}), "module")
            findings.notes.append(
                f"the float32 recheck gives no verdict on {places}, such as "
                f"{module_in_words(site.owner)}: {why}"
            )
        if not findings.faults:
            errors = (site.error for site in sites if site.passed)
            largest = number(max(errors, default=0.0))
            findings.notes.append(f"rechecked in float32, where the largest error is {largest}")

    def gradients(self, findings: Findings) -> None:
        """Those of every layer, and then those of a compiled port as it really runs."""
        forward = findings.sites
        again, sites, trace = self._backward(forward, watched=True)
        if not findings.faults:
            remark = "this shows only when gradients are enabled"
            findings.add(fault._replace(remark=remark) for fault in Blame(again, trace).faults())
        findings.sites = [*forward, *sites]
        findings.add(Blame(sites, trace).faults())
        if not findings.faults and has_compiled_parts(self.actual.model):
            _, sites, _ = self._backward(forward, watched=False)
            remark = "its gradients are right uncompiled, but not as you run it"
            findings.add([Fault("", site, remark=remark) for site in sites if site.failed][:1])

    def gradients_in_float32(self, findings: Findings, forced: bool) -> None:
        """Roundings cannot be followed through a backward pass, so any at all leave no verdict."""
        why = "a custom kernel runs, or the weights could not be rounded alike"
        try:
            faults = self._widened_backward([s for s in findings.sites if not s.is_gradient])
        except Exception as error:
            if forced:
                raise
            faults, why = None, f"it raised {raised(error)}"
        if faults is None:
            findings.notes.append(f"the gradients were not rechecked in float32: {why}")
        findings.add(fault._replace(remark=_ONLY_WIDE) for fault in faults or ())

    def _widened_backward(self, forward: Sequence[Site]) -> list[Fault] | None:
        if self.port.precision.quantized or any(each.arithmetic().rough for each in self._alike):
            return None
        of_port, of_reference = backward.seeds_for(forward, self.port)
        trace = Trace(self.trace.store)
        found = rechecking.widened_backward(*self.actual, of_port, self._alike[0], trace)
        if found is None:
            return None
        port = replace(self._with_gradients(forward, trace, found), precision=FLOAT32)
        with self._alike[1].learning() as search:
            ways = Ways(search, [replace(search, nudge=NUDGE)])
            run = self._rounds(port, ways, self.reference._replace(seeds=of_reference)).settled()
        if any(site.failed and site.place.kind == "output" for site in run.sites):
            return None  # The recheck of the forward pass has excused it.
        sites = [site for site in run.sites if site.is_gradient]
        explicit = {site for site in sites if self.judge.is_explicit(site.place.key)}
        return Blame(sites, trace).faults(ignoring=explicit)

    def _with_gradients(
        self, forward: Sequence[Site], trace: Trace, found: dict[torch.Tensor, torch.Tensor]
    ) -> Port:
        paired = self._by_weights(forward)
        weights = backward.weight_gradients(self.port_root, self.reference.root, paired, found)
        return replace(self.port, trace=trace, partners=paired, weight_gradients=weights)

    def _backward(self, forward: Sequence[Site], watched: bool) -> tuple[Sites, Sites, Trace]:
        """The sites of the forward pass and of the backward pass, and the port's trace of both."""
        of_port, of_reference = backward.seeds_for(forward, self.port)
        trace = Trace(self.trace.store, choices=self.trace.choices)
        found = backward.run_backward(*self.actual, of_port, trace, watched)
        port = self._with_gradients(forward, trace, found)
        rounds = self._rounds(port, self.ways, self.reference._replace(seeds=of_reference))
        both = rounds.settled().sites
        sites = [site for site in both if site.is_gradient]
        if not any(site.match for site in sites):
            raise Error("no weight or float input is in both models, so grad=True compares nothing")
        return [site for site in both if not site.is_gradient], sites, trace

    def _faults(self, run: Run, step: int | None) -> list[Fault]:
        blame = Blame(run.sites, self.trace)
        differs = any(site.failed and site.place.kind == "result" for site in run.sites)
        if step is None or not differs:
            return blame.faults()
        # From there on the two write different texts, unless the port's own tokens were put in.
        later = [site for site in run.sites if site.step > step and not site.firm]
        remark = f"the reference's scores rule out the token that it chose at step {step}"
        faults = blame.faults(ignoring=set(later))
        return [fault if fault.module else fault._replace(remark=remark) for fault in faults]

    def _rounds(self, port: Port, ways: Ways, reference: Reference | None = None) -> Rounds:
        return Rounds(reference or self.reference, port, ways, self.progress)

    def _is_right(self, run: Run, rounds: Rounds) -> bool:
        """Whether every value is accounted for without the weights' help."""
        if self.port.precision.is_half or rounds.claim(run):
            return False
        if any(site.has_weights and not site.match for site in run.sites):
            return False
        rounds.confirm(run)
        return not any(site.failed for site in run.sites)

    def _pair(self, paired: partners.Partners) -> None:
        self.port.partners = paired
        if self.port.precision.quantized and self.port_root is not None:
            unquantized = unquantized_weights(self.reference.root, self.port_root, paired)
            self.reference = self.reference._replace(unquantized=unquantized)

    def _partners(self, order: list[str], known: partners.Partners) -> partners.Partners:
        if self.trace.inferred:
            return {}
        return partners.completed(known, names_of(self.trace, order, self.judge.options), order)

    def _by_weights(self, sites: Sequence[Site]) -> partners.Partners:
        order = _order(sites)
        port_order = list(dict.fromkeys(call.module for call in self.trace.calls))
        return self._partners(order, partners.by_weights(*self._weights, port_order, order))

    @cached_property
    def _weights(self) -> tuple[partners.Weights, partners.Weights]:
        roots = self.port_root, self.reference.root
        dtype = coarsest(*(dtype_of(own) for root in roots if (own := float_type(root))))
        return partners.Weights(roots[0], dtype), partners.Weights(roots[1], dtype)

    @cached_property
    def _alike(self) -> tuple[rechecking.Alike, rechecking.Alike]:
        port, reference = self._weights
        paired = {
            path: other for path, other in self.port.partners.items() if path in reference.modules
        }
        backwards = {other: path for path, other in paired.items()}
        of_port = rechecking.Alike(port, reference, backwards)
        return of_port, rechecking.Alike(reference, port, paired)

    def _repeats(self, bare: Trace) -> bool:
        """Whether the run without hooks gave what the watched one did, to within the floors."""
        watched, own = self.trace.outputs or {}, bare.outputs or {}
        rounding = Rounding(unit=self.port.precision.unit())

        def agrees(part: str) -> bool:
            place, views = Place(Key("", 1, part), "result"), (own[part], watched[part])
            actual, expected = (slot.value.view for slot in views)
            mask = self.judge.mask(place.key, expected.shape)
            return self.judge.verdict(place, actual, expected, mask, rounding).passed

        return bare is self.trace or (watched.keys() == own.keys() and all(map(agrees, own)))

    def _widened(self) -> tuple[Trace, list[Site]]:
        of_port, of_reference = self._alike
        trace = Trace(self.trace.store)
        rechecking.widened_trace(*self.actual, of_port.arithmetic(), trace)
        port = replace(self.port, trace=trace, precision=FLOAT32)
        search = of_reference.arithmetic(self.reference.coded(self.port.precision))
        ways = Ways(search, [replace(search, nudge=NUDGE)])
        return trace, self._rounds(port, ways).settled().sites

    def _excuses(self, sites: list[Site], findings: Findings) -> dict[Site, str]:
        matched = {site.match.value for site in sites if site.match}
        first, unit = {site.place: site for site in findings.sites}, self.port.precision.unit()
        excuses = {}
        for site in sites:
            if site.failed and self.judge.is_explicit(site.place.key):
                excuses[site] = "it has a criterion of its own"
            elif site.failed and (why := rechecking.excuse_for(site, matched, first, unit)):
                excuses[site] = why
        return excuses


def _is_wiped_out(site: Site) -> bool:
    """Whether the port has only zeros or NaN in a module's output, which no folding explains."""
    if not (site.match and site.variable and site.place.kind == "output"):
        return False
    values = site.match.value.view.values()
    return not (np.isfinite(values) & (values != 0)).any()


def _order(sites: Sequence[Site]) -> list[str]:
    """The reference's modules, in the order that they first ran."""
    return list(dict.fromkeys(site.place.key.module for site in sites))
