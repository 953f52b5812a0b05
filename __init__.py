"""Train and evaluate block text-diffusion models."""
