"""Exact resuming under a Trainer."""

from datamodules.loading.resume.callback import ExactResume

__all__ = ["ExactResume"]
