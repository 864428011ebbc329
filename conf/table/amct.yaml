# @package _global_
# AMCT also runs in float16, which a CPU is many times slower at. On a GPU, add dtype=float16.
lm:
  window: 2048
  blank_lines: true
table:
  name: amct
  title: HiFloat8 on language models, under AMCT's protocol
  models: [smollm2, smollm2_360m, smollm2_1.7b]
  columns:
    FP32: fp32
    Cast: {name: hif8_cast, per_channel: true}
    Quantile: hif8_quantile
    OFMR: hif8_ofmr
  also: [kl]
