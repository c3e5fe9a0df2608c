# The Point Transformer V3 paper's nuScenes-lidarseg recipe: see docs/training.md.
size: paper
epochs: 50
batch: 12
optimizer: adamw
rate: 2.0e-3
block_rate: 0.1
warm_up: 0.04
weight_decay: 0.005
clip: 1.0e+6
mixed_precision: true
terms: CC BY-NC-SA 4.0, non-commercial use only

classes:
  barrier: 9
  bicycle: 14
  bus: [15, 16]
  car: 17
  construction_vehicle: 18
  motorcycle: 21
  pedestrian: [2, 3, 4, 6]
  traffic_cone: 12
  trailer: 22
  truck: 23
  driveable_surface: 24
  other_flat: 25
  sidewalk: 26
  terrain: 27
  manmade: 28
  vegetation: 30
ignore: [0, 1, 5, 7, 8, 10, 11, 13, 19, 20, 29, 31]
ground: [driveable_surface, other_flat, sidewalk, terrain]
movable: [bicycle, bus, car, construction_vehicle, motorcycle, pedestrian, trailer, truck]
