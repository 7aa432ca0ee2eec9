"""Exact KV-cache compression. Importing registers the pipeline task, and patches nothing.

`__init__.pyi` lists the public names. They load on first use, so that reading or scoring results
does not import torch.
"""

from importlib import import_module as _import_module
from time import time as _time

import lazy_loader as _lazy_loader
import wrapt as _wrapt

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
_IMPORTED_AT = _time()  # no press was imported before this

# The pipeline's module registers the task: now if transformers' pipelines are loaded, else then.
_wrapt.register_post_import_hook(
    lambda _: _import_module("kvcomp.integrations.pipeline.pipeline"), "transformers.pipelines"
)
