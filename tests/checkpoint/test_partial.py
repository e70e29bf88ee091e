"""Loading with `strict=False` into a state that has grown."""

import pytest

import autodist as ad
from autodist import checkpoint, nn


class Counters:
    def __init__(self, **values):
        self.values = values

    def state_dict(self):
        return dict(self.values)

    def load_state_dict(self, state):
        self.values = {key: state[key] for key in self.values}


@pytest.mark.parametrize("write", [checkpoint.save, checkpoint.export])
def test_an_added_layer_is_left_alone_with_one_warning(write, tmp_path):
    old, new = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    added, path = new[1].weight.tolist(), tmp_path / "saved"
    write(path, old)
    with pytest.raises(ValueError, match=r"1\.weight.* is missing"):
        checkpoint.load(path, new)
    with pytest.warns(UserWarning, match=r"1\.weight.*1\.bias") as caught:
        checkpoint.load(path, new, strict=False)
    assert [each.filename for each in caught] == [__file__]
    assert (new[0].weight.tolist(), new[1].weight.tolist()) == (old[0].weight.tolist(), added)


def test_added_values_objects_and_list_items_are_left_alone(tmp_path):
    checkpoint.save(tmp_path, {"step": 3, "xs": [ad.ones(2)], "counters": Counters(seen=5)})
    state = {"step": 0, "best": 9.5, "xs": [ad.zeros(2), ad.zeros(1)]}
    state |= {"counters": Counters(seen=0, skipped=1), "more": Counters(seen=2)}
    with pytest.warns(UserWarning, match="lacks") as caught:
        checkpoint.load(tmp_path, state, strict=False)
    (message,) = (str(each.message) for each in caught)
    assert all(key in message for key in ("['best']", "['xs'][1]", "['skipped']", "['more']"))
    assert (state["step"], state["best"]) == (3, 9.5)
    assert [x.tolist() for x in state["xs"]] == [[1, 1], [0]]
    assert (state["counters"].values, state["more"].values) == (
        {"seen": 5, "skipped": 1},
        {"seen": 2},
    )


def test_a_wrong_shape_is_still_refused(tmp_path):
    checkpoint.save(tmp_path, nn.Linear(2, 2))
    with pytest.raises(ValueError, match="shape"):
        checkpoint.load(tmp_path, nn.Linear(3, 2), strict=False)


def test_a_detached_copy_beside_its_tensor_keeps_a_value_of_its_own(tmp_path):
    checkpoint.save(tmp_path, {"anchor": ad.ones(1), "w": ad.zeros(1)})
    w = nn.Parameter([5.0])
    state = checkpoint.load(tmp_path, {"anchor": w.detach(), "w": w})
    assert (state["anchor"].item(), w.item()) == (1, 0)
