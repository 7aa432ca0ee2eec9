"""The `kvcomp-serve` command. Whatever can be refused is refused before the model loads."""

import ctypes
import ipaddress
import logging
import os
import platform
import socket
import sys
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field, ValidationError

from kvcomp.errors import as_command

if TYPE_CHECKING:  # these import torch, for which `--help` should not wait
    from kvcomp.evaluation.launch.one_press import Served
    from kvcomp.evaluation.serve.model import ServedModel

_KEY_VARIABLE = "KVCOMP_API_KEY"
_M_ARENA_MAX = -8  # its number for glibc's `mallopt`
_HELP = f"""\
Serve one model under one press, for clients that speak OpenAI's protocol. It is a research tool.

  kvcomp-serve model.name=HuggingFaceTB/SmolLM2-135M-Instruct press=keydiff budget=256 port=8000

The model and the press are given in a sweep's words, each with one value:

  model.name=NAME      any model on the Hugging Face hub, or a folder; or a config, as model=NAME
  press=NAME           none by default. `kvcomp --help` lists them
  ratio=0.5            the share of tokens to remove, after each turn; or budget=256
  protect=system       the roles that are kept whole; none lets the press evict any
  bits=8               also key_codec, value_codec, prefill_chunk_size, seed and press.KEY
  --config-dir FOLDER  where your own configs are

The server's own:

  host=127.0.0.1       any other than loopback needs a key, in the variable {_KEY_VARIABLE}
  port=8000            0 takes any that is free
  pool_gb=4            for the compressed caches of recent conversations; 0 keeps none. By default,
                       a fifth of a GPU's free memory, or a sixteenth of a CPU's
  max_tokens=16384     the longest answer to a chat request that sets no limit
  batch_size=32        the most answers to write at once. By default, it goes by the free memory"""


class _Options(BaseModel):
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    pool_gb: float | None = Field(None, ge=0, allow_inf_nan=False)
    max_tokens: int | None = Field(None, ge=1)
    batch_size: int | None = Field(None, ge=1)


@as_command("kvcomp-serve")
def main(words: list[str]) -> None:
    if {"--help", "-h"} & {*words}:
        print(_HELP)
        return
    if not all(map(find_spec, ("fastapi", "uvicorn"))):
        raise ImportError("The server needs FastAPI and uvicorn: pip install 'kvcomp[serve]'")
    options, words = _own_options(words)
    _share_one_heap()
    api_key = os.environ.get(_KEY_VARIABLE, "").strip() or None
    with _listener(options.host, options.port, api_key) as listener:
        from kvcomp.evaluation.launch.one_press import served
        from kvcomp.evaluation.serve.app import Server

        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        chosen = served(words)
        server = Server(model := _load(chosen, options), api_key)
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print(f"Serving {model.name} with press={chosen.spec} at {url}", flush=True)
        try:
            server.run([listener])
        except KeyboardInterrupt:
            if server.has_work:  # a long prefill cannot be interrupted, nor torch be unloaded in it
                print("\nStopped.", file=sys.stderr, flush=True)
                os._exit(130)
            raise


def _own_options(words: list[str]) -> tuple[_Options, list[str]]:
    """And the words that are left for the model and the press."""
    own, others = {}, []
    for word in words:
        name, _, value = word.partition("=")
        if (bare := name.lstrip("-").replace("-", "_")) in ("api_key", "key"):
            raise ValueError(f"Others can read a command line. Put the key in {_KEY_VARIABLE}.")
        if name in _Options.model_fields:
            own[name] = None if value == "null" else value
        elif bare in _Options.model_fields:
            raise ValueError(f"Write {bare}=VALUE, and not {name}.")
        else:
            others.append(word)
    try:
        return _Options.model_validate(own), others
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"{fault['loc'][0]}={fault['input']}: {fault['msg']}.") from None


def _share_one_heap() -> None:
    """Or glibc gives threads heaps of their own, each of which keeps the most that it has held."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _listener(host: str, port: int, api_key: str | None) -> socket.socket:
    """A client that connects while the model loads waits for it."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda x: x[0] != socket.AF_INET)
        if api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise ValueError(
                f"host={host} can be reached from other machines, so it needs an API key. Put one "
                f"in the environment variable {_KEY_VARIABLE}."
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise OSError(f"Cannot listen on host={host} port={port}. {error.strerror}.") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _load(chosen: "Served", options: _Options) -> "ServedModel":
    from kvcomp.evaluation.serve.model import ServedModel, Settings, check_press
    from kvcomp.evaluation.sweep.model import model_of
    from kvcomp.keys import digest
    from kvcomp.model.chat import ChatTemplate

    check_press(chosen.press)
    given, model = chosen.model, model_of(chosen.model, 1, None)
    pipe = model.pipeline()
    template = ChatTemplate(
        pipe.tokenizer,
        pipe.processor,
        given.enable_thinking,
        given.use_chat_template,
        variables=given.chat_template_kwargs or None,
    )
    described = [model.describe(), asdict(chosen.spec), chosen.prefill_chunk_size, chosen.seed]
    settings = Settings(
        given.name,
        f"kvcomp-{version('kvcomp')}-{digest(described)[:12]}",
        chosen.bits,
        chosen.prefill_chunk_size,
        chosen.seed,
        options.batch_size,
        given.backend,
        given.cuda_graphs,
        options.max_tokens or Settings.max_tokens,
        None if options.pool_gb is None else int(options.pool_gb * 1e9),
    )
    return ServedModel(pipe.model, template, chosen.press, settings)
