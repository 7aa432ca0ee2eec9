"""A pretend CUDA graph: the device's work is noted with its very tensors, and done again.

As on a GPU, a replay runs none of the Python that was recorded, so every number that the host
worked out stays as it was, and a wait during the capture is an error.
"""

from contextlib import contextmanager
from weakref import WeakKeyDictionary

from tests.support.pretend.labels import tensors_in


def replacements(tally, on_host):
    """For `torch.cuda`."""

    workspaces = WeakKeyDictionary()  # cuBLAS has one for each stream, which dies with any graph

    class CUDAGraph:
        stream = None

        def replay(self):
            if workspaces.get(self.stream) is not self.workspace:
                raise RuntimeError("the graph's cuBLAS workspace was freed (pretend)")
            tally.operation("graph")
            with on_host():
                for work in self.work:
                    work()

        def __del__(self):
            if self.stream is not None:
                workspaces.pop(self.stream, None)

    @contextmanager
    def graph(cuda_graph, stream, **_):
        tally.operation("capture")
        cuda_graph.stream, cuda_graph.workspace = stream, workspaces.setdefault(stream, object())
        tally.recording = cuda_graph.work = []
        try:
            yield
        finally:
            tally.recording = None

    return {
        "CUDAGraph": CUDAGraph,
        "graph": graph,
        "is_current_stream_capturing": lambda: tally.recording is not None,
    }


def again(operation, args, kwargs, result):
    """Do an operation of torch's anew, and leave what it gives in the tensors of `result`."""
    for old, new in zip(tensors_in(result), tensors_in(operation(*args, **kwargs)), strict=True):
        if old.data_ptr() != new.data_ptr():
            old.copy_(new)
