"""Says what keeps a plan from fitting, and what would make it fit. Each remedy is tried on the forecasts."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rewriter.planning.loads import FULL, Demand, Hardware
from rewriter.planning.offer import Offer
from rewriter.planning.solver import Solution, solve
from rewriter.targets.version import STRONGLY_TYPED_SINCE

_EFFORT = 1_000  # each remedy takes many plans
_HALVINGS, _LOWEST_RATE = 14, 1e-6


def excesses(offers: Sequence[Offer], solution: Solution, hardware: Hardware) -> Iterator[str]:
    loads = solution.loads
    for core, (load, loadables) in enumerate(zip(loads.cores, loads.loadables, strict=True)):
        if load > FULL:
            yield f"dla{core} would be {load:.0%} busy, above the limit of {FULL:.0%}"
        if loadables > hardware.loadables:
            yield f"dla{core} would have {loadables} loadables, above the limit of {hardware.loadables}"
    if loads.gpu > (most := FULL * (1 - hardware.gpu_reserved)):
        yield f"the models would take {loads.gpu:.1%} of the GPU, above the limit of {most:.1%}"
    for offer, times in zip(offers, loads.times, strict=True):
        if (limit := offer.member.max_latency) and times.latency > limit:
            yield f"{offer.member.name} would take up to {times.latency:.3g} ms, above its max-latency of {limit:g}"


def remedies(offers: Sequence[Offer], hardware: Hardware) -> list[str]:
    """Parts are left out, since their sizes follow from the rates and the module. So a remedy errs on the safe side."""
    demands = [
        offer.demand(
            [form for form in offer.forms if form.kind != "part" or form.max_ms == offer.job.max_ms] or offer.forms
        )
        for offer in offers
    ]

    def fits(changed: Sequence[Demand], on: Hardware = hardware) -> bool:
        return all(demand.forms for demand in changed) and solve(changed, on, _EFFORT).fits

    found = [*_rates(offers, demands, fits), *_latencies(offers, demands, hardware), *_int8(offers, demands, fits)]
    found += [*_power_mode(offers, fits), *_keys(offers, demands, fits)]
    if hardware.gpu_reserved and fits(demands, hardware._replace(gpu_reserved=0)):
        share = _largest(lambda each: fits(demands, hardware._replace(gpu_reserved=each * hardware.gpu_reserved)))
        found.append(f"Lower gpu-reserved to {math.floor(share * hardware.gpu_reserved * 100) / 100:g}.")
    if found or not any(demand.max_latency for demand in demands):
        return found
    unhurried = [replace(demand, max_latency=None) for demand in demands]
    return [f"{remedy} Then also drop max-latency." for remedy in _rates(offers, unhurried, fits)]


_Fits = Callable[[Sequence[Demand]], bool]


def _rates(offers: Sequence[Offer], demands: Sequence[Demand], fits: _Fits) -> Iterator[str]:
    def slowed(factor: float, only: int | None) -> list[Demand]:
        return [replace(each, fps=each.fps * factor) if only in (None, k) else each for k, each in enumerate(demands)]

    def factor_for(only: int | None) -> float:
        return _largest(lambda factor: fits(slowed(factor, only)))

    if not (for_all := factor_for(None)):
        return
    factor, index = max((factor_for(k), k) for k in range(len(demands))) if demands[1:] else (for_all, 0)
    if factor:
        yield f"Lower the fps of {offers[index].member.name} to {_floored(demands[index].fps * factor)}."
    if demands[1:] and factor < for_all / 2:
        rates = ", ".join(f"{offer.member.name} {_floored(offer.member.fps * for_all)}" for offer in offers)
        yield f"Lower every fps: {rates}."


def _latencies(offers: Sequence[Offer], demands: Sequence[Demand], hardware: Hardware) -> Iterator[str]:
    def relaxed(factor: float) -> Solution:
        changed = [replace(each, max_latency=each.max_latency and each.max_latency / factor) for each in demands]
        return solve(changed, hardware, _EFFORT)

    if any(demand.max_latency for demand in demands) and (factor := _largest(lambda each: relaxed(each).fits)):
        needed = zip((offer.member for offer in offers), relaxed(factor).loads.times, strict=True)
        late = [(own.name, times.latency) for own, times in needed if times.latency > (own.max_latency or math.inf)]
        if late:
            limits = " and ".join(f"{name} to {math.ceil(ms * 100) / 100:g}" for name, ms in late)
            yield f"Raise the max-latency of {limits}."


def _int8(offers: Sequence[Offer], demands: Sequence[Demand], fits: _Fits) -> Iterator[str]:
    quantised = {k: each.demand(each.forecasts(each.dla, True)) for k, each in enumerate(offers) if not each.job.int8}
    if needed := [offers[k] for k in _fewest(quantised, demands, fits)]:
        key = "qdq" if offers[0].dla.version >= STRONGLY_TYPED_SINCE else "int8"
        yield f"Allow INT8 for {_names(needed)}: set {key} = true, and load-inputs to real samples.{_outdated(needed)}"


def _keys(offers: Sequence[Offer], demands: Sequence[Demand], fits: _Fits) -> Iterator[str]:
    """Yields the keys that narrow a model's choices too far."""
    any_core = {k: replace(each, core=None) for k, each in enumerate(demands) if each.core is not None}
    if needed := [offers[k] for k in _fewest(any_core, demands, fits)]:
        yield f"Drop the dla-core of {_names(needed)}."
    with_gpu = {
        k: replace(demand, forms=[*demand.forms, offer.on_the_gpu(offer.dla, int8=False)])
        for k, (offer, demand) in enumerate(zip(offers, demands, strict=True))
        if offer.job.strict or offer.job.dla_io
    }
    if needed := [offers[k] for k in _fewest(with_gpu, demands, fits)]:
        yield f"Let {_names(needed)} go to the GPU, which strict, dla-io, standalone and state each rule out."


def _fewest(changed: dict[int, Demand], demands: Sequence[Demand], fits: _Fits) -> list[int]:
    """Returns which of the changes the plan needs in order to fit, or none if even all of them are too little."""

    def fits_with(chosen: dict[int, Demand]) -> bool:
        return bool(chosen) and fits([chosen.get(k, demand) for k, demand in enumerate(demands)])

    if not fits_with(changed):
        return []
    for index in sorted(changed, key=lambda k: demands[k].fps * demands[k].forms[0].cost.latency()):
        if fits_with(fewer := {k: demand for k, demand in changed.items() if k != index}):
            changed = fewer
    return list(changed)


def _names(offers: Sequence[Offer]) -> str:
    return " and ".join(offer.member.name for offer in offers)


def _outdated(offers: Sequence[Offer]) -> str:
    """A time that stayed in the file would be taken for one in the new precision or power mode."""
    measured = [offer for offer in offers if offer.measured.dla or offer.measured.gpu]
    return f" Then time {_names(measured)} again." if measured else ""


def _power_mode(offers: Sequence[Offer], fits: _Fits) -> Iterator[str]:
    now = offers[0].dla
    modes = {name: each for name, each in now.chip.modules.items() if each.product == now.module.product}
    for name, module in sorted(modes.items(), key=lambda each: each[1].dla_mhz):
        if module.dla_mhz > now.module.dla_mhz:
            faster = copy.copy(now)
            faster.module, faster.speed = module, replace(now.speed, mhz=module.dla_mhz)
            if fits([each.demand(each.forecasts(faster, any(form.int8 for form in each.forms))) for each in offers]):
                instead = ", in place of dla-clock" if offers[0].job.dla_clock else ""
                yield f'Use a faster power mode: module = "{name}"{instead}.{_outdated(offers)}'
                return


def _largest(holds: Callable[[float], bool]) -> float:
    """Returns about the largest factor up to 1 that holds, or 0 if none does."""
    low, high = _LOWEST_RATE, 1.0
    if not holds(low):
        return 0
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _floored(value: float) -> str:
    """Returns the value rounded down to two digits."""
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return f"{math.floor(value / step) * step:g}"
