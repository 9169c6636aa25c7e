# ResNet-50 on CIFAR-100, after NERSC's SC20 "Deep Learning at Scale" tutorial.
# A key that is left out has that recipe's value. The default learning rate is 0.1 at batch 128,
# and grows with the square root of the batch.
version: 1

baseline: {}
bs128: {batch_size: 128}

# Each config adds optimizations to the last. Its -prof variant runs two short epochs for Nsight Systems.
bs256: &plain {batch_size: 256}
bs256-amp: &amp {batch_size: 256, opt: [amp]}
bs256-amp-nhwc: &nhwc {batch_size: 256, opt: [amp, nhwc]}
bs256-amp-nhwc-extra-opts: &five
  batch_size: 256
  opt: [amp, nhwc, fused_sgd, set_to_none, cudnn_benchmark]

bs256-prof:
  <<: [*plain, &profiled {enable_profiling: true, max_epochs: 2, save_checkpoint: false}]
bs256-amp-prof: {<<: [*amp, *profiled]}
bs256-amp-nhwc-prof: {<<: [*nhwc, *profiled]}
bs256-amp-nhwc-extra-opts-prof: {<<: [*five, *profiled]}

# Larger batches, for more GPUs. From 1024 on, accuracy needs the warm-up.
bs128-opt: {<<: *five, batch_size: 128}
bs512-opt: &long {<<: *five, batch_size: 512, max_epochs: 120}
bs1024-opt: {<<: *long, batch_size: 1024}
bs2048-opt: {<<: *long, batch_size: 2048}
bs1024-warmup-opt: {<<: *long, batch_size: 1024, lr_warmup_epochs: 8}
bs2048-warmup-opt: {<<: *long, batch_size: 2048, lr_warmup_epochs: 16}
