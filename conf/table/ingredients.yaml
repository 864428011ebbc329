name: ingredients
title: What each part of the auto recipe buys
models: [resnet18, mobilenetv2, distilbert]
columns:
  FP32: fp32
  Auto: auto
  No UINT8: {name: auto, candidates: [int8, e2m5, e3m4, e4m3fn]}
  No range search: {name: auto, input_scale: minmax}
  No per-channel: {name: auto, per_channel: false}
  No exact pixels: {name: auto, exact_pixels: false}
  No smoothing: {name: auto, smoothing: false}
  No compensation: {name: auto, compensation: false}
  No bias correction: {name: auto, bias_correction: false}
also: [kl]
