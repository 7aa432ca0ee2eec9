"""The `kvcomp` command: it plans a sweep and runs it, or answers a question about its config."""

import ctypes
import os
import platform
import textwrap
from argparse import Namespace

from hydra._internal.hydra import Hydra

from kvcomp.errors import as_command
from kvcomp.evaluation.launch import overrides
from kvcomp.evaluation.launch.compose import config_loader
from kvcomp.evaluation.launch.plan import plan
from kvcomp.evaluation.launch.run import logging_to_console, run

_HELP = """\
Run KV-cache compression methods on a benchmark, beside the uncompressed model.

  kvcomp press=keydiff,ada_snapkv ratio=0.5,0.75 benchmark=needle limit=20 out=results/first

Every combination of the values is run. Run a command again, and it resumes.

  ratio=0.5            the share of tokens to remove; or budget=256, or byte_fraction=1/8
  read_fraction=1/8    or the share of the bytes that a step reads
  model.name=NAME      any model on the Hugging Face hub, or a folder
  press.KEY=VALUE      a press's own option; likewise benchmark.KEY
  --config-dir FOLDER  where your own configs are
  --cfg job            show every option, and run nothing
  --hydra-help         show Hydra's other flags

{configs}

Other commands, each with its own --help:
{commands}"""
_OTHER_COMMANDS = {
    "report": "write a results folder's report as one HTML page",
    "table": "write a paper's table from results",
    "score": "score stored predictions again",
    "calibrate": "compute the weights that some presses need",
    "lm-eval": "run lm-evaluation-harness under a press",
    "serve": "serve a model under a press, in OpenAI's protocol",
}
# By the variable with which a user sets each: its number for glibc's `mallopt`, and our bytes.
_MALLOC_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": (-3, 2**25), "MALLOC_TRIM_THRESHOLD_": (-1, 2**28)}


@as_command("kvcomp", when_stopped="Stopped. Run the same command to go on from here.")
def main(words: list[str]) -> None:
    """Run a command line as a sweep, be it of one cell."""
    if words and (name := words[0].replace("_", "-")) in _OTHER_COMMANDS:
        raise ValueError(f"To {_OTHER_COMMANDS[name]}, run the command kvcomp-{name}.")
    _reuse_freed_memory()
    line = overrides.command_line(words)
    if overrides.is_query(line):
        _answer(line)
        return
    with logging_to_console():
        run(plan(words))


def _answer(line: Namespace) -> None:
    """Of a sweep, the config that is shown is that of each option's first value."""
    with config_loader(line) as loader:
        hydra, name = Hydra("kvcomp", loader), line.config_name
        if line.help:
            groups = ("model", "benchmark", "press", "experiment")
            print(_help({group: loader.get_group_options(group) for group in groups}))
        elif line.hydra_help:
            hydra.hydra_help(name, overrides.argument_parser(), line)
        elif line.shell_completion:
            hydra.shell_completion(name, line.overrides)
        else:
            first = [str(x[0].input_line) for x in overrides.axes(line.overrides, loader).values()]
            if line.cfg:
                hydra.show_cfg(name, first, line.cfg, line.package, line.resolve)
            else:
                hydra.show_info(line.info, name, first)


def _help(configs: dict[str, list[str]]) -> str:
    lists = (f"{group}={', '.join(names)}" for group, names in configs.items())
    return _HELP.format(
        configs="\n".join(textwrap.fill(x, 100, subsequent_indent="  ") for x in lists),
        commands="\n".join(f"  kvcomp-{name:<14}{job}" for name, job in _OTHER_COMMANDS.items()),
    )


def _reuse_freed_memory() -> None:
    """Or glibc gives a layer's large temporaries back, and the next layer faults them in again.

    It holds for the whole process, so only the command does it, and `run_sweep` does not.
    """
    if platform.libc_ver()[0] == "glibc" and not _MALLOC_SETTINGS.keys() & os.environ.keys():
        for number, size in _MALLOC_SETTINGS.values():
            ctypes.CDLL(None).mallopt(number, size)
