import pytest
import torch

from fsodkit.training.muon import Muon, orthogonalize


def test_singular_values_move_to_about_one():
    values = orthogonalize(torch.diag(torch.tensor([10.0, 3, 0.5]))).diagonal()
    assert values.tolist() == pytest.approx([1, 1, 1], abs=0.35)


def test_a_wide_weight_takes_an_orthogonal_step_and_a_bias_an_adam_step():
    weight = torch.zeros(32, 64, requires_grad=True)
    bias = torch.zeros(2, requires_grad=True)
    optimizer = Muon([{"params": [weight, bias], "lr": 0.1, "weight_decay": 0}])
    weight.grad = 100 * torch.eye(32, 64)
    bias.grad = torch.tensor([100.0, -1])
    optimizer.step()
    assert torch.allclose(weight, -0.5 * orthogonalize(torch.eye(32, 64)), atol=1e-4)
    assert bias.tolist() == pytest.approx([-0.1, 0.1])
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[weight]["exp_avg"][0, 0] == pytest.approx(10)
