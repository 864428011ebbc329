name: auto
title: The auto recipe beside All Mixed
models: [resnet18, resnet50, mobilenetv2, efficientnet_b3, vit, distilbert, gpt2]
columns:
  FP32: fp32
  All Mixed: all_mixed
  Auto: auto
also: [kl]
