name: table4
title: With and without subnormals
models: [resnet50]
columns:
  FP32: fp32
  E5M2: e5m2
  E4M3: e4m3
  E3M4: e3m4
  E2M5: e2m5
  E5M2 without: e5m2_nosub
  E4M3 without: e4m3_nosub
  E3M4 without: e3m4_nosub
  E2M5 without: e2m5_nosub
