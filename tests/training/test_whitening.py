import pytest
import torch
from torch import nn

from fsodkit.training.whitening import WhitenedAdamW, sample_input_rows, update_preconditioner


def test_principal_directions_are_damped_to_the_rest():
    rows, state = torch.diag(torch.tensor([10.0, 4, *[1] * 62])), {}
    for state["step"] in range(1, 200):
        damp = update_preconditioner(rows, state)
    assert damp(torch.eye(64)).diagonal().tolist() == pytest.approx([0.1, 0.25, *[1] * 62], abs=1e-3)


@pytest.mark.parametrize("side", [3, 6])
def test_a_convolutions_rows_are_laid_out_like_its_weights(side):
    conv, x = nn.Conv2d(4, 1, 3, bias=False), torch.randn(2, 4, side, side)
    products = sample_input_rows(conv, x) @ conv.weight.movedim(1, -1).flatten()
    assert (products[:, None] - conv(x).flatten()).abs().amin(1).max() < 1e-5


def compute_final_loss(width, create_optimizer):
    """Of fitting a line to inputs that all share one large part."""
    torch.manual_seed(0)
    net, shared, truth = nn.Linear(width, 1), 30 * torch.randn(width), torch.randn(width, 1) / 10
    nn.init.zeros_(net.weight)
    step = create_optimizer([{"params": list(net.parameters()), "lr": 3e-3, "weight_decay": 0.05}], net)
    for _ in range(150):
        own = torch.randn(32, width)
        loss = (net(shared + own) - own @ truth).square().mean()
        step.zero_grad()
        loss.backward()
        step.step()
    return loss.item()


def test_it_learns_what_a_shared_part_hides_from_adamw_and_is_adamw_on_narrow_layers():
    def create_adamw(groups, net):
        return torch.optim.AdamW(groups)

    assert compute_final_loss(128, WhitenedAdamW) < 0.2 * compute_final_loss(128, create_adamw)
    assert compute_final_loss(8, WhitenedAdamW) == pytest.approx(
        compute_final_loss(8, create_adamw), rel=1e-3
    )
