regions: [backbone, neck, head]
fp16_layers: []
quantize_adds: true
activations: asymmetric
weights: per_channel
scale: learned
scale_lr: 1.0e-3
scale_gradient: plain
widen: 1
narrow_until: 0.5
fold_bn: false
freeze_bn_at: 0
bn_reestimation: true
freeze_scale_at: follow
