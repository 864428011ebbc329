label: faster_rcnn
task: detection
library: openmmlab
name: faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py
url: https://download.openmmlab.com/mmdetection/v2.0/faster_rcnn/faster_rcnn_r50_fpn_1x_coco/faster_rcnn_r50_fpn_1x_coco_20200130-047c8118.pth
