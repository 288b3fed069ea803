import torch

from fsodkit.detector.neck import FPN


def test_standardized_laterals_are_not_dominated_by_one_large_channel():
    torch.manual_seed(0)
    neck = FPN([8], [64], [8], 32, norm=True)
    features = torch.randn(4, 64, 8, 8)
    features[:, 0] = 130 + 50 * features[:, 0]

    def measure_dependence():
        """The mean change of the output when the other channels change sign."""
        changed = torch.cat([features[:, :1], -features[:, 1:]], 1)
        return (neck.laterals[0](features) - neck.laterals[0](changed)).abs().mean().item()

    assert measure_dependence() < 0.2
    neck.standardize_laterals([features])
    assert measure_dependence() > 1.4
    assert neck.laterals[0][0](features).mean((0, 2, 3)).abs().max() < 1e-5
