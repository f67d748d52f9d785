"""Evaluating cpu_kernel.py."""
