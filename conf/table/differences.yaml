name: differences
title: The known differences from the authors' code
models: [resnet18, mobilenetv2]
columns:
  FP32: fp32
  INT8: int8
  INT8, extra sites: {name: int8, scope: [extra]}
  All Mixed: all_mixed
  All Mixed, extra sites: {name: all_mixed, scope: [extra]}
  Mixed FP8(r): mixed_fp8_r
  Mixed FP8(r), log step: {name: mixed_fp8_r, selector: log_resolution}
also: [kl]
