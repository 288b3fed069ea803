"""TFA (Wang et al., 2020): extend a base detector's outputs to the novel classes, then fine-tune.

Every method starts this way. TFA itself then trains only those outputs, on K shots of every class.
"""

import torch

from fsodkit.detector.branch import Branch


@torch.no_grad()
def inherit_weights(branch: Branch, source: Branch, base_class_count: int) -> None:
    """Copy the weights of `source` into `branch`, whose rows for the novel classes stay random.

    A novel RPN starts as a copy of the base RPN, with its own random objectness layer.
    """
    inherited = source.state_dict()
    for name, tensor in branch.state_dict().items():
        weights = inherited.get(name.removeprefix("novel_"))
        if weights is None or name.startswith("novel_rpn.objectness"):
            continue
        if name.startswith("box_head.classifier"):
            tensor[: 1 + base_class_count] = weights[: 1 + base_class_count]
        elif name.startswith("box_head.regressor"):
            tensor[: 4 * (1 + base_class_count)] = weights[: 4 * (1 + base_class_count)]
        else:
            tensor.copy_(weights)
