import gc
import weakref
from unittest import mock

import torch

from tirsched._measure.timing import Replay


def test_a_replay_keeps_the_kernel_and_the_tensors_that_its_graph_uses():
    def kernel(tensor):
        tensor.add_(1)

    tensor = torch.zeros(1)
    used = weakref.ref(kernel), weakref.ref(tensor)
    with mock.patch("torch.cuda"):
        replay = Replay(kernel, [[tensor]])
    del kernel, tensor
    gc.collect()
    assert replay.calls == 1 and all(one() is not None for one in used)
