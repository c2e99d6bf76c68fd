"""Batching, atomic writes, escaping and tuned kernels."""
