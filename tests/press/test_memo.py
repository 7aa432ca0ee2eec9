import torch

from kvcomp.press.layer_inputs import Memo


def test_a_sort_is_reused_only_for_equal_keys_whoever_writes_to_them():
    calls = []

    def sort(key):
        calls.append(key.tolist())
        return key.argsort()

    memo, key = Memo(), torch.tensor([3.0, 1.0, 2.0])
    memo.sorted(sort, key).zero_()
    assert memo.sorted(sort, key.clone()).tolist() == [1, 2, 0]
    key[0] = 0
    assert memo.sorted(sort, key).tolist() == [0, 1, 2]
    assert calls == [[3, 1, 2], [0, 1, 2]]
