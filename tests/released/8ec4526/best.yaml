version: 1
model: convnet
data: images
batch_size: 64
workers: 0
lr: 0.05
opt: []
