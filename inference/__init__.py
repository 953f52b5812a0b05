"""Uses a trained run: `Run` is behind `diffcanvas.load` and every command after training."""
