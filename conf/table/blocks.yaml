name: blocks
title: The block formats beside auto
models: [resnet18, resnet50, mobilenetv2, efficientnet_b3, vit, distilbert, gpt2]
columns:
  FP32: fp32
  All Mixed: all_mixed
  Auto: auto
  MXFP8: mxfp8
  MXINT8: mxint8
  MXFP6: mxfp6
  MXFP4: mxfp4
  NVFP4: nvfp4
also: [kl]
