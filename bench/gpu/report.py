"""The results so far, on disk. Everything starts as not run, so a run that is killed leaves a true report."""

import datetime
import json

from bench.gpu import markdown, probes, targets

_NOT_RUN = {"status": "not run", "detail": "the run ended, or its deadline came, before this"}


class Report:
    """`plan` and `files` are what is left to do of those that were asked for, after what an `earlier` report holds."""

    def __init__(self, folder, device, is_tiny, files, plan, earlier=None):
        self._folder = folder
        self._data = data = earlier or {"machine": _NOT_RUN, "tests": {}, "measurements": {}}
        data |= {"device": device, "simulation": device == "sim", "tiny": is_tiny, "finished": False}
        data["date"] = datetime.date.today().isoformat()

        def is_open(results, key):
            return results.get(key, _NOT_RUN)["status"] == "not run"

        self.files = [file for file in files if is_open(data["tests"], file)]
        # Rivals are timed together, so one that is left makes all of them run again.
        rows = data["measurements"]
        self.plan = {x: field for x, field in plan.items() if any(is_open(rows.get(x, {}), who) for who in field)}
        data["tests"] |= dict.fromkeys(self.files, _NOT_RUN)
        rows |= {subject: dict.fromkeys(field, _NOT_RUN) for subject, field in self.plan.items()}
        self._write()

    def set_machine(self, result):
        """Returns why nothing can be measured on it, if that is so."""
        earlier = self._data["machine"]
        if earlier["status"] != "ok":
            self._set(self._data, "machine", result, result.get("model", "the device"))
        if result["status"] != "ok":
            return f"{result['detail']}\n`python -m cudaep doctor` may say more."
        for key, what in (("identity", "GPU or driver"), ("build", "build of cudaep")):
            if earlier.get(key, result[key]) != result[key]:
                return f"the report to resume is of another {what}: {earlier[key]}, and this is {result[key]}"
        return None

    def set_tests(self, file, result):
        self._set(self._data["tests"], file, result, file)

    def set_measurement(self, key, result):
        subject, who = key
        self._set(self._data["measurements"][subject], who, result, f"{subject}, {who}")

    def finish(self):
        self._data["finished"] = True
        self._write()
        print(f"\n{markdown.render(self._data)}\nThis and its JSON are in {self._folder}")

    def exit_status(self):
        groups = [self._data["tests"], *self._data["measurements"].values()]
        statuses = {result["status"] for group in groups for result in group.values()}
        return 1 if "failed" in statuses else 3 if "not run" in statuses else 0

    def _set(self, group, key, result, label):
        group[key] = result
        self._write()
        detail = result.get("detail", "").partition("\n")[0]
        print(f"{result['status']:<12}{label}" + f": {detail}" * bool(detail), flush=True)

    def _write(self):
        data = self._data
        data["targets"] = [] if data["tiny"] else targets.ratios(data["measurements"])
        data["constants"] = {} if data["tiny"] else probes.constants(data["measurements"])
        for suffix, text in (("json", json.dumps(data, indent=1)), ("md", markdown.render(data))):
            partial = self._folder / "gpu_check.partial"
            partial.write_text(text, encoding="utf-8")
            partial.replace(self._folder / f"gpu_check.{suffix}")


def read(path):
    """A report to resume."""
    data = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(data, dict) or not {"device", "tiny", "machine", "tests", "measurements"} <= data.keys():
        raise ValueError("it is no gpu_check.json")
    return data
