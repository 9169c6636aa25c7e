# The reference recipe: ResNet-50 on CIFAR-100, as in NERSC's SC20 "Deep Learning at Scale" tutorial.
model: resnet50
lr: 0.1 # at batch 128; it grows with the square root of the batch
momentum: 0.9
weight_decay: 5.0e-4
crop_padding: 4
rotation_degrees: 15
mean: [0.5071, 0.4865, 0.4409]
std: [0.2673, 0.2564, 0.2762]
workers: 6 # for each rank, but no more than its cores allow
