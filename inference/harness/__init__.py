"""EleutherAI's lm-evaluation-harness, with a run as its model. It needs the `lm-eval` extra."""
