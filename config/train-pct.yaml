# PCT as its paper trains it, for ModelNet40 and ShapeNet-Part. A sample is 32 objects.
size: paper
epochs: 250
optimizer: sgd
rate: 0.01
weight_decay: 0.0005
clip: 1000
