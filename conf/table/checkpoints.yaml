name: checkpoints
title: One architecture under two training recipes
models: [resnet18, resnet18_a1, resnet50, resnet50_a1]
columns:
  FP32: fp32
  INT8: int8
  NIA: nia
  All Mixed: all_mixed
  Auto: auto
also: [kl]
