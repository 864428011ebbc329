name: llm
title: Language models in the formats that are served
models: [smollm2, smollm2_360m, smollm2_1.7b]
columns:
  FP32: fp32
  FP8: fp8
  INT8: w8a8
  HiFloat8: hif8_cast
  Auto: {name: auto, quantize_head: false}  # as all the others have it
  W4A16: {name: w4a16, group_size: 64}
  NVFP4: nvfp4
  MXFP4: mxfp4
also: [kl, megabytes]
zero_shot:  # unless lm.tasks names some for every row
  smollm2: [lambada_openai, arc_easy, piqa]
