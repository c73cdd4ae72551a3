"""FLOP counting of complete pipeline calls, with the weights on the meta device so that they use no memory."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from poseadapter.backbones.patching import patch_attributes

aten = torch.ops.aten


class FlopCounter(TorchDispatchMode):
    """Counts the FLOPs of matrix products, attention and convolutions, as `torch.utils.flop_counter` does.

    Tensors that do not depend on a weight, such as the schedule and the token ids, have real values on the CPU. Tensors
    that do are meta tensors, and evaluate to ones when read.
    """

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        is_meta = [leaf.is_meta for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not any(is_meta):
            kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
        elif operation is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        elif operation is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        elif operation is aten.copy_.default:
            return args[0].fill_(1)
        elif not all(is_meta) and operation is not aten.index.Tensor:
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        output = operation(*args, **kwargs)
        if formula := flop_registry.get(operation.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=output)
        return output

    def run_cached(self, forward: Callable[..., Any], cache: dict[Hashable, Any], *args: Any, **kwargs: Any) -> Any:
        """Call `forward` twice for each set of input shapes, and afterwards reuse the second result from `cache`.

        The first call is not reused, because it may include one-time work.
        """
        runs = cache.setdefault(tuple(getattr(leaf, "shape", None) for leaf in tree_leaves((args, kwargs))), [])
        if len(runs) < 2:
            initial_flops = self.flops
            runs.append((forward(*args, **kwargs), self.flops - initial_flops))
        else:
            self.flops += runs[-1][1]
        return runs[-1][0]


def count_flops(runs: Sequence[Callable[[], object]], cached_models: Sequence[nn.Module]) -> list[int]:
    """Return the FLOPs of each of `runs`. The cost of each of `cached_models` must depend only on its input shapes."""
    counter, counts = FlopCounter(), []
    no_autocast = torch.amp, "autocast", lambda *_, **__: nullcontext()  # Z-Image uses it; meta lacks it
    for run in runs:
        patches = [(model, "forward", partial(counter.run_cached, model.forward, {})) for model in cached_models]
        with counter, patch_attributes([*patches, no_autocast]):
            counter.flops = 0
            run()
        counts.append(counter.flops)
    return counts
