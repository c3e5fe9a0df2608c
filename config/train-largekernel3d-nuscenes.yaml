# The LargeKernel3D paper's nuScenes recipe: see docs/training.md.
size: paper
# The paper's 20 epochs are over frames resampled by class, which are about 4.5 times as many.
epochs: 90
batch: 8
optimizer: adamw
rate: 1.0e-3
warm_up: 0.4
weight_decay: 0.01
beta2: 0.99
clip: 35
terms: CC BY-NC-SA 4.0, non-commercial use only
