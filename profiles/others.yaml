# Named configs for models other than ResNet-50.
version: 1

# pytorch-ignite's precision benchmark: ladder --each --config precision --opt amp,bf16,amp_o2
precision:
  model: wide_resnet50_2
  batch_size: 256
  max_epochs: 20

# pytorch-ignite's crash-and-resume check: check-resume --config fastresnet
fastresnet: &one_cycle
  model: fastresnet
  data: cifar10
  batch_size: 512
  rotation_degrees: 0
  nesterov: true
  weight_decay: 1e-4
  lr: 0.04
  schedule: piecewise
  lr_milestones: [[0, 0], [4, 1], [24, 0]]
  max_epochs: 24
  checkpoint_every: 200

# Sonnet's example with four replicas. On a machine with one GPU, they share it.
replicas:
  model: cifar10_convnet
  data: cifar10
  gpus: 4
  batch_size: 400
  augment: false
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
  lr: 0.1
  weight_decay: 0
  schedule: constant
  max_epochs: 20

# The small model on fastresnet's schedule: a whole training in minutes, even on a CPU.
convnet: {<<: *one_cycle, model: convnet, data: null, batch_size: 128}
