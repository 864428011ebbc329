label: retinanet
task: detection
library: openmmlab
name: retinanet/retinanet_r50_fpn_1x_coco.py
url: https://download.openmmlab.com/mmdetection/v2.0/retinanet/retinanet_r50_fpn_1x_coco/retinanet_r50_fpn_1x_coco_20200130-c2398f9e.pth
