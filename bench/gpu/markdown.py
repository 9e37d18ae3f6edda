"""The report as Markdown. The verdicts come last, where the end of a log shows them."""

import collections

from bench.gpu import contenders, movers, plan, probes
from bench.tables import markdown_table
from bench.workloads import TIMED_ON_A_GPU

_SIMULATION = """\
**This is a simulation: no GPU was used, and nothing was timed.** Sizes are tiny, and the peers ran on the CPU."""
_TINY = "**This is a rehearsal at tiny sizes.** Its times say nothing of the workloads, so it has no verdicts."
_METHOD = """\
Times are medians by CUDA events, with half the distance between the quartiles. Rivals took turns, and their results
were checked before and after. A loop's time runs from the call until the host knows that the outputs are ready, with
the feeds on the GPU (the trip count excepted) and TF32 off. `onnxruntime` is its CUDA provider."""


def render(data):
    machine, measured = data["machine"], data["measurements"]
    versions = ", ".join(f"{name} {version}" for name, version in machine.get("versions", {}).items())
    own = [who for who in contenders.NAMES if who not in contenders.PEERS]
    parts = [
        f"# cudaep on {machine.get('model', 'a device that did not open')}, {data['date']}",
        _SIMULATION if data["simulation"] else _TINY if data["tiny"] else _METHOD,
        "" if data["finished"] else "**The run did not reach its end.**",
        machine.get("identity", ""),
        versions,
        *_clocks(measured),
        *_problems(data),
        *_times("cudaep's loops", measured, TIMED_ON_A_GPU, own),
        *_times("The peers' loops", measured, TIMED_ON_A_GPU, contenders.PEERS),
        *_times("A sweep of one size", measured, plan.SWEEP, own),
        *_times("The helper", measured, movers.CASES, movers.NAMES),
        *_times("Probes", measured, probes.SUBJECTS, ["probe", *own]),
        *_constants(data["constants"]),
        *_tests(data["tests"], data["device"]),
        *_targets(data["targets"]),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _times(title, measured, subjects, names):
    rows = {subject: measured[subject] for subject in subjects if subject in measured}
    if names := [who for who in names if any(who in row for row in rows.values())]:
        cells = [
            [subject, *(_cell(row[who], who) if who in row else "" for who in names)] for subject, row in rows.items()
        ]
        yield f"## {title}"
        yield markdown_table(["Subject", *names], cells)


def _cell(result, who):
    if result["status"] != "ok":
        return result["status"]
    text = "correct"
    if seconds := result.get("seconds"):
        unit, scale = ("ms", 1e3) if seconds >= 1e-4 else ("µs", 1e6) if seconds >= 1e-7 else ("ns", 1e9)
        low, high = result["quartiles"]
        text = f"{seconds * scale:.4g} {unit}" + (
            f" ±{(high - low) / 2 / seconds:.0%}" if result["runs"] > 1 else " once"
        )
    if result.get("blocks", 1) > 1:
        text += f" ({result['blocks']} blocks)"
    return text + (f" ({result['strategy']})" if result.get("strategy", who) != who else "")


def _clocks(measured):
    results = [(f"{subject} ({who})", x) for subject, row in measured.items() for who, x in row.items()]
    rounds = [(label, turn) for label, result in results for turn in result.get("rounds", [])]
    if known := [turn for _, turn in rounds if "core_mhz" in turn]:
        core, memory = ([turn[key] for turn in known] for key in ("core_mhz", "memory_mhz"))
        throttled = ", ".join(dict.fromkeys(label for label, turn in rounds if turn.get("is_throttled")))
        yield (
            f"After each turn the cores ran at {min(core)} to {max(core)} MHz, and the memory at {min(memory)} to "
            f"{max(memory)} MHz. Slowed by power or heat: {throttled or 'nothing'}."
        )
    for why in dict.fromkeys(turn["no_clocks"] for _, turn in rounds if "no_clocks" in turn):
        yield f"Clocks could not be read: {why}."


def _constants(constants):
    if any(x["measured"] is not None for x in constants.values()):
        rows = [
            [f"`{name}`", f"{x['assumed']:,}", "" if x["measured"] is None else f"{x['measured']:,.1f}"]
            for name, x in constants.items()
        ]
        yield "## The constants of cudaep/_compiler/lower/costs.py"
        yield "Costs are in cycles. The grid barrier's two are a line fitted to its times."
        yield markdown_table(["Name", "Assumed", "Measured"], rows)


def _tests(files, device):
    if not files:
        return
    yield f"## Tests with CUDAEP_TEST_DEVICES={device}"
    keys = ("passed", "failed", "skipped", "not_run")
    statuses = collections.Counter(result["status"] for result in files.values())
    totals = ", ".join(f"{sum(x.get(key, 0) for x in files.values())} {key.replace('_', ' ')}" for key in keys)
    yield f"Files: {', '.join(f'{count} {status}' for status, count in statuses.items())}."
    yield f"Tests in the files that were collected: {totals}."
    if rows := [[file, x["status"], *(x.get(k, "") for k in keys)] for file, x in files.items() if x["status"] != "ok"]:
        yield markdown_table(["File", "Status", "Passed", "Failed", "Skipped", "Not run"], rows)


def _targets(targets):
    if not targets:
        return
    rows = []
    for x in targets:
        if x["rival"]:
            ratio = f"{x['ratio']:.2f}x ({x['range'][0]:.2f} to {x['range'][1]:.2f})"
            verdict = x["verdict"] + f" (no time for {', '.join(x['missing'])})" * bool(x["missing"])
            target = f"{x['target']}x" if x["target"] else ""
            rows.append([x["subject"], x["against"], x["rival"], ratio, target, verdict])
    verdicts = collections.Counter(x["verdict"] for x in targets if x["target"])
    yield "## Targets"
    yield "A ratio is the fastest rival's time over that of `auto` or of the helper. Its range is by the quartiles."
    if rows:
        yield markdown_table(["Subject", "Against", "Rival", "Ratio", "Target", "Verdict"], rows)
    untimed = collections.defaultdict(list)
    for x in targets:
        if not x["rival"]:
            untimed[x["against"]].append(x["subject"])
    for against, subjects in untimed.items():
        yield f"No ratio against {against}: {', '.join(subjects)}."
    yield f"In all: {', '.join(f'{count} {verdict}' for verdict, count in verdicts.most_common())}."


def _problems(data):
    results = [("the device", data["machine"]), *data["tests"].items()]
    results += [(f"{subject} ({who})", x) for subject, row in data["measurements"].items() for who, x in row.items()]
    grouped = collections.defaultdict(list)
    for label, result in results:
        if result["status"] != "ok":
            grouped[result["status"], result["detail"]].append(label)
    if grouped:
        yield "## What failed or was not run"
    for (status, detail), labels in sorted(grouped.items()):
        yield f"**{status}**: {', '.join(labels)}\n\n```\n{detail}\n```"
