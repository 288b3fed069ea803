"""The one training loop, its optimizers and schedule, and the samples that it is fed."""
