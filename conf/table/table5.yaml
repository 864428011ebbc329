name: table5
title: 6-bit formats, chosen by output MSE and by resolution
models:
  [resnet18, resnet50, mobilenetv2, regnet3.2g, efficientnet_b3, vit,
   retinanet, faster_rcnn, yolox_m, yolox_l, detr,
   deeplabv3, pspnet, unet, segformer, espnet]
columns:
  FP32: fp32
  Mixed FP6: mixed_fp6
  Mixed FP6(r): mixed_fp6_r
also: [select_seconds]
