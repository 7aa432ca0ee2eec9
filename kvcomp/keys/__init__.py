"""Keys: digests of what a file, an object, a press and a model are.

Sweeps, the harness's cache and compressed contexts reuse a result only under an equal key. A key
is the same in every process and on every device.

The user's code is keyed as it is loaded, with every value that it reads. A library's code is keyed
by its name and version. What cannot be read, such as a lock, is keyed by the text `unreadable`,
which by default equals no other.
"""

from kvcomp.keys.code import unwatched
from kvcomp.keys.digests import checksums, digest, of_files, of_kvcomp, of_tensors, stored_tensors
from kvcomp.keys.models import patches_of_transformers
from kvcomp.keys.objects import in_use, of_model, of_object, of_press

__all__ = [
    "checksums",
    "digest",
    "in_use",
    "of_files",
    "of_kvcomp",
    "of_model",
    "of_object",
    "of_press",
    "of_tensors",
    "patches_of_transformers",
    "stored_tensors",
    "unwatched",
]
