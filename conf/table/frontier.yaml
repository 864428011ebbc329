name: frontier
title: Accuracy against stored size
models: [resnet18, mobilenetv2, distilbert, smollm2]
columns:
  FP32: fp32
  3 bits: {name: auto, bits: 3}
  3.5 bits: {name: auto, bits: 3.5}
  4 bits: {name: auto, bits: 4}
  5 bits: {name: auto, bits: 5}
  8 bits: {name: auto, bits: 8}
  MXFP4: mxfp4
  NVFP4: nvfp4
  W4A16: w4a16
  INT8: w8a8
also: [kl, megabytes]
