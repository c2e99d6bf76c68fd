"""Algorithm 1: the optimizer, the train steps, the loop and its checkpoints."""
