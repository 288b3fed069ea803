import os

import numpy as np
import pytest

from fsodkit import credentials
from fsodkit.errors import InputError
from fsodkit.settings.training import TrainingSettings
from fsodkit.training.sample_loading import PicklableSampler, StepSampler, prefetch_steps, select_worker_count

URL = "https://example.invalid/a.tif"


class ProbeSampler(PicklableSampler):
    def __call__(self, indices, rng):
        if indices.start >= 16:
            raise InputError("a.tif is truncated")
        return list(indices), rng.random(), os.getpid(), credentials.restore_credentials(URL)


def prefetch(sampler, steps, worker_count):
    step_sampler = StepSampler(sampler, TrainingSettings(batch=4, accumulate=2), 7, range(1, 2))
    return prefetch_steps(step_sampler, steps, worker_count)


def test_workers_yield_the_steps_in_order_until_one_fails(monkeypatch):
    monkeypatch.setattr(credentials, "_given_urls", {URL: f"{URL}?sig=abc"})
    loader = prefetch(ProbeSampler(), range(1, 9), 2)
    for step, expected_indices in ((1, [6, 7]), (2, [10, 11]), (3, [14, 15])):
        (((indices, value, process_id, url), rng),) = next(loader)
        assert (indices, url) == (expected_indices, f"{URL}?sig=abc")
        assert [value, rng.random()] == np.random.default_rng([7, step, 1]).random(2).tolist()
        assert process_id != os.getpid()
    with pytest.raises(InputError, match=r"a\.tif is truncated"):
        next(loader)


def test_a_plain_function_runs_in_this_process():
    (((process_id, _),),) = prefetch(lambda indices, rng: os.getpid(), range(1), 2)
    assert process_id == os.getpid()


@pytest.mark.parametrize(
    ("workers", "device_type", "process_count", "expected"),
    [(None, "cpu", 1, 0), (None, "cuda", 1, 8), (None, "cuda", 4, 3), (0, "cuda", 1, 0), (2, "cpu", 1, 2)],
)
def test_only_cuda_has_workers_by_default(monkeypatch, workers, device_type, process_count, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 24)
    assert select_worker_count(workers, device_type, process_count) == expected
