"""Alternative source phases, which the experiment `source_phase` compares."""
