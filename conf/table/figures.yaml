# The runs behind Figures 3 to 5, which depend on the calibration data alone.
name: figures
title: The models in the figures
models: [resnet50, mobilenetv2]
columns:
  FP32: fp32
  All Mixed: all_mixed
  INT8: int8
  E5M2: e5m2
  E4M3: e4m3
  E3M4: e3m4
  E2M5: e2m5
