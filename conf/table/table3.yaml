name: table3
title: BERT on GLUE
models: [bert]
glue_tasks: [cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte]
columns:
  FP32: fp32
  INT8: int8
  NIA: nia
  Mixed FP8: mixed_fp8
  Mixed FP8(r): mixed_fp8_r
  All Mixed: all_mixed
  Limited Mix: limited_mix
  W4A8: w4a8
means: true
