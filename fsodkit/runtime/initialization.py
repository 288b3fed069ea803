"""Building a network without the random initialization that loaded weights would replace."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_INITIALIZERS = frozenset(
    {
        Tensor.uniform_,
        Tensor.normal_,
        Tensor.erfinv_,
        nn.init.normal_,
        nn.init.uniform_,
        nn.init.kaiming_uniform_,
    }
)


class SkipRandomInitialization(TorchFunctionMode):
    """Within it, random fills leave their tensor uninitialized. Every parameter must then be loaded.

    The meta device would do the same, but leaves the buffers that are not stored without values.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _INITIALIZERS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})
