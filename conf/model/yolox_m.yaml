label: yolox_m
task: detection
library: openmmlab
name: yolox/yolox_m_8xb8-300e_coco.py
# mmdet publishes no YOLOX-m, so these are the authors' weights, with the score threshold that they evaluate at.
url: https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/yolox_m.pth
overrides:
  model:
    test_cfg:
      score_thr: 0.001
