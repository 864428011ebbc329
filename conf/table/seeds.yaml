# @package _global_
# The cells behind the published claims that turn on less than a point.
seeds: 3
table:
  name: seeds
  title: Close calls, over three calibrations
  models: [resnet18, resnet50, mobilenetv2]
  columns:
    FP32: fp32
    INT8: int8
    Mixed FP8: mixed_fp8
    All Mixed: all_mixed
    OFMR: {name: hif8_ofmr, quantize_head: false}  # as in the hifloat8 table
  also: [kl]
