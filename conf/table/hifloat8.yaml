name: hifloat8
title: HiFloat8's three algorithms
models: [resnet18, resnet50, mobilenetv2, vit, distilbert, gpt2, smollm2]
columns:
  FP32: fp32
  INT8: int8
  NIA: nia
  All Mixed: all_mixed
  Cast: hif8_cast
  Quantile: hif8_quantile
  OFMR: {name: hif8_ofmr, quantize_head: false}  # as the other two have it
also: [kl]
