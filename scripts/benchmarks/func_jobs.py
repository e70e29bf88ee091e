"""Per-sample gradients and a Laplacian, beside `torch.func`."""

import warnings
from pathlib import Path

import work
from ported import ported


def transform(side: str, name: str) -> work.Job:
    warnings.filterwarnings("ignore", "There is a performance drop")
    source = ported(Path(__file__).with_name("func_models.py"), side)
    torch, (model, shape) = source.torch, getattr(source, name)()
    weights = {key: work.weight(key, p.shape) for key, p in model.named_parameters()}
    model.load_state_dict({key: torch.tensor(x) for key, x in weights.items()})
    x = torch.tensor(work.matrix(shape[0], torch.Size(shape[1:]).numel()).reshape(shape))
    function = source.laplacian if name == "pinn" else source.per_sample_gradients
    results = list(function(model, x))
    cost = {"flops": 0, "traffic": 4 * sum(each.numel() for each in results)}
    return work.repeated(lambda: function(model, x), values=[work.magnitude(results[0])], **cost)
