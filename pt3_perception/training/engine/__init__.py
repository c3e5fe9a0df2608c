"""The training loop, with its batches, optimizers, checkpoints and process group."""
