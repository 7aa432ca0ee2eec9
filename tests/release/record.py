"""Record the checked-out code as a release: `python -m tests.release.record`.

It writes the folder that is named for the version in pyproject.toml, which is never written again,
and replaces interface.json. Run it once, on the commit that is released and with that commit
installed. Whatever its diff removes from interface.json needs an upgrade step in the changelog.
"""

import json
import os
import shutil
import tempfile
from importlib import import_module
from pathlib import Path

from safetensors.torch import save_file

import kvcomp
import presses
from tests.release import interface, stored
from tests.release.releases import HERE, PROJECT, run_command


def main():
    release = HERE / PROJECT["version"]
    if (release / "stored.json").exists():
        raise SystemExit(f"Release {release.name} is recorded already. Raise the version first.")
    for module in map(import_module, ("kvcomp", "kvcomp.configs", "presses")):
        if HERE.parents[1] not in Path(module.__file__).resolve().parents:
            raise SystemExit(f"{module.__name__} is from another checkout. Install this one.")
    pipe = stored.counting_pipeline()
    expected = {
        "contexts": _record_contexts(pipe, release / "contexts"),
        "calibrations": _record_calibrations(pipe, release / "calibrations"),
        "results": _record_results(pipe, release / "sweep"),
    }
    (release / "stored.json").write_text(_as_json(expected) + "\n", "utf-8")
    (HERE / "interface.json").write_text(_as_json(interface.describe()) + "\n", "utf-8")


def _record_contexts(pipe, folder):
    expected, logits = {}, {}
    for name, arguments in stored.CONTEXTS.items():
        path = folder / f"{name}.safetensors"
        if not path.exists():
            pipe.compress(stored.CONTEXT, **arguments).save(path)
        context, press = kvcomp.CompressedContext.load(path), stored.press_to_pass_again(name)
        expected[name] = stored.observe_context(pipe, context, press)
        logits[name] = stored.logits_after(pipe, context, press)
    save_file(logits, folder.parent / "logits.safetensors")
    return expected


def _record_calibrations(pipe, folder):
    expected = {}
    for name, make in stored.CALIBRATIONS.items():
        path = folder / f"{name}.safetensors"
        options = {"samples": 2, "length": 400, "steps": 20 if name == "fast_kvzip" else None}
        presses.calibrate(make(), pipe, [stored.CONTEXT * 20], path, overwrite=True, **options)
        expected[name] = stored.observe_calibration(pipe, name, path)
    return expected


def _record_results(pipe, folder):
    """The sweep runs in a folder of its own, so that its records hold relative paths only."""
    rows = [
        {"context": context, "question": question, "task": task}
        for context in (stored.CONTEXT, "My dog is called Biscuit. On Friday it rained all day.")
        for task, question in zip(("who", "what"), stored.QUESTIONS, strict=True)
    ]
    for row in rows[:-1]:  # labels that the uncompressed model meets, and one row without
        asked = "\n\n" + row["question"].strip()  # as the benchmark joins them
        row["answer"] = pipe(row["context"].strip(), question=asked, max_new_tokens=4)["answer"]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    start = Path.cwd()
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(folder / "questions.jsonl", scratch)
        stored.save_counting_model(Path(scratch))
        os.chdir(scratch)
        try:
            decoding = ["press.target_size=16", "press.compression_interval=2"]
            run_command("kvcomp", *stored.SWEEP, "press=keydiff", "bits=null,4", "cost=true")
            run_command("kvcomp", *stored.SWEEP, "press=decoding_keydiff", *decoding)
        finally:
            os.chdir(start)
        shutil.copytree(Path(scratch, "results/records"), folder / "results/records")
    observed = stored.observe_results(folder / "results")
    if not any(row["difference"] for row in observed["comparison"]):
        raise SystemExit("All cells score the same, which would test nothing. Change the labels.")
    return observed


def _as_json(value, indent=""):
    """Indented, but with what is short on one line."""
    line, inner = json.dumps(value), indent + " "
    if len(indent + line) <= 100 or not isinstance(value, dict | list):
        return line
    if isinstance(value, list):
        items = [_as_json(item, inner) for item in value]
    else:
        items = [f"{json.dumps(key)}: {_as_json(item, inner)}" for key, item in value.items()]
    return f"{line[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{line[-1]}"


if __name__ == "__main__":
    main()
