"""Decides what each step computes, and in which pages and slots. It holds integers, never tensors."""

from pronk_engine.scheduler.scheduler import Scheduler

__all__ = ["Scheduler"]
