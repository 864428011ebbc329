name: table2
title: Vision models at 8 bits
models:
  [resnet18, resnet50, mobilenetv2, regnet3.2g, efficientnet_b3, vit,
   retinanet, faster_rcnn, yolox_m, yolox_l, detr,
   deeplabv3, pspnet, unet, segformer, espnet]
columns:
  FP32: fp32
  INT8: int8
  NIA: nia
  Mixed FP8: mixed_fp8
  Mixed FP8(r): mixed_fp8_r
  All Mixed: all_mixed
  Limited Mix: limited_mix
means: true
