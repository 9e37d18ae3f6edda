"""Measuring a subject's contenders in turns, so that a drift of the clocks or of the load meets them all.

Each contender has a process of its own, so that a crash or a hang loses only itself. They prepare side by side.
From then on only one has work at a time, because first calls tune kernels by timing them.
"""

import statistics
import time

from bench.gpu.processes import POLL_SECONDS, Child

ROUNDS = 5
MOST_SECONDS = 90
"""For one answer, with its imports and compilation."""
_MOST_TIMED_SECONDS = 1.5
"""A contender that has been timed for so long sits out the later rounds."""
_WORKER = ["-m", "bench.gpu.worker"]


class _DeadlineError(Exception):
    pass


class Workers:
    """The contenders' processes, which last from subject to subject because importing a peer takes seconds."""

    def __init__(self, device, is_tiny, scratch, deadline):
        self._arguments = [*_WORKER, device, "tiny" if is_tiny else "full", str(scratch)]
        self._scratch, self._deadline, self._children = scratch, deadline, {}

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        """The deadline ends the `with` quietly."""
        self.keep_only(())
        return kind is _DeadlineError

    def keep_only(self, names):
        for who in [who for who in self._children if who not in names]:
            self._children.pop(who).stop()

    def ask(self, who, verb, subject=""):
        self.tell(who, verb, subject)
        return self.answer(who)

    def tell(self, who, verb, subject=""):
        if time.monotonic() > self._deadline:
            raise _DeadlineError
        if who not in self._children:
            self._children[who] = Child([*self._arguments, who], self._scratch, takes_orders=True)
        self._children[who].tell([verb, subject])

    def answer(self, who):
        child, limit, result = self._children[who], time.monotonic() + MOST_SECONDS, None
        while result is None:
            has_ended, now = child.status() is not None, time.monotonic()
            if records := child.receive():
                (result,) = records
            elif has_ended:
                result = {"status": "failed", "detail": child.last_words()}
            elif now > self._deadline:
                raise _DeadlineError
            elif now > limit:
                result = {"status": "failed", "detail": f"it hung, or took more than {MOST_SECONDS} s"}
            else:
                time.sleep(POLL_SECONDS)
        if result["status"] == "failed":  # The CUDA context may be spoilt.
            self._children.pop(who).stop()
        return result


def run(plan, workers, record):
    """Calls `record((subject, contender), result)` for each result that the deadline leaves time for."""
    fields = list(plan.values())
    for done, subject in enumerate(plan):
        workers.keep_only({who for field in fields[done:] for who in field})
        _measure(subject, fields[done], workers, record)


def _measure(subject, field, workers, record):
    turns = {who: [] for who in field}

    def goes_on(who, result):
        if result["status"] != "ok":
            del turns[who]
            record((subject, who), result)
        return who in turns

    for who in field:
        workers.tell(who, "prepare", subject)
    for who in field:
        goes_on(who, workers.answer(who))
    for who in list(turns):
        goes_on(who, workers.ask(who, "check"))
    for count in range(ROUNDS):
        for who in list(turns)[:: -1 if count % 2 else 1]:
            has_time = sum(turn["spent"] for turn in turns[who]) < _MOST_TIMED_SECONDS
            if has_time and goes_on(who, turn := workers.ask(who, "time")):
                turns[who].append(turn)
    # A replay may go wrong where a first run does not, so a time counts only after a second check.
    for who in turns:
        workers.tell(who, "finish")
    for who in list(turns):
        if goes_on(who, result := workers.answer(who)):
            record((subject, who), result | summary(turns[who]))


def summary(turns):
    """The median and the spread of a contender's times, and each round's median and clocks. `sim` has none."""
    times = [seconds for turn in turns for seconds in turn["times"]]
    if not times:
        return {}
    low, median, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    rounds = [{"seconds": statistics.median(turn["times"]), **turn["clocks"]} for turn in turns]
    spread = {"quartiles": [low, high], "least_seconds": min(times), "most_seconds": max(times)}
    return {"seconds": median, **spread, "runs": len(times), "rounds": rounds}
