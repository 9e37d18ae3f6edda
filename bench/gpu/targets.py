"""The ratios that the project aims for, from measured times only."""

from bench.gpu import contenders, movers, plan
from bench.workloads import ENSEMBLES, SMALL_BODIES, TIMED_ON_A_GPU

_CHOICE = 0.9
"""The share of the best forced strategy's speed that `auto` should have."""


def _goals(subject):
    """What cudaep is held against: a title, its contender, the rivals, and the least ratio or None."""
    if subject in movers.CASES and movers.CASES[subject].has_target:
        yield "a device copy", "helper", ("device_copy",), 0.9
    if subject in TIMED_ON_A_GPU:
        field = contenders.of(subject)
        # onnxruntime's CUDA provider has a row of its own, so that its absence leaves the others' verdict standing.
        peers = tuple(who for who in field if who in contenders.PEERS and who != "onnxruntime")
        if subject in ENSEMBLES:
            yield "JAX", "auto", tuple(who for who in peers if who.startswith("jax")), 20
        yield "the fastest peer", "auto", peers, 5 if subject in SMALL_BODIES else None if subject in ENSEMBLES else 1
        if "onnxruntime" in field:
            yield "onnxruntime", "auto", ("onnxruntime",), 20 if subject in SMALL_BODIES else 1
        yield "the best strategy", "auto", tuple(who for who in field if who in contenders.FORCED), _CHOICE
    if subject in plan.SWEEP:
        yield "the best strategy", "auto", contenders.FORCED, _CHOICE


def ratios(measurements):
    """Each ratio is the fastest rival's time over cudaep's. Its range pits one's quartiles against the other's."""
    rows = []
    for subject, results in measurements.items():
        timed = {who: result for who, result in results.items() if result.get("seconds")}
        for against, ours, rivals, target in _goals(subject):
            row = {"subject": subject, "against": against, "target": target, "rival": None, "ratio": None}
            row |= {"missing": [who for who in (ours, *rivals) if who not in timed], "verdict": "unknown"}
            if ours in timed and (present := [who for who in rivals if who in timed]):
                rival = min(present, key=lambda who: timed[who]["seconds"])
                (our_low, our_high), (low, high) = timed[ours]["quartiles"], timed[rival]["quartiles"]
                row |= {"rival": rival, "ratio": timed[rival]["seconds"] / timed[ours]["seconds"]}
                row["range"] = [low / our_high, high / our_low]
                row["verdict"] = _verdict(*row["range"], target, row["missing"])
            rows.append(row)
    return rows


def _verdict(least, most, target, missing):
    if target is None:
        return "no target"
    # A rival that is missing could only lower the ratio, so a miss is certain without it.
    if most < target:
        return "missed"
    if missing:
        return "unknown"
    return "met" if least >= target else "within the spread"
