label: deeplabv3
task: segmentation
library: openmmlab
name: deeplabv3/deeplabv3_r50-d8_4xb2-40k_cityscapes-512x1024.py
url: https://download.openmmlab.com/mmsegmentation/v0.5/deeplabv3/deeplabv3_r50-d8_512x1024_40k_cityscapes/deeplabv3_r50-d8_512x1024_40k_cityscapes_20200605_022449-acadc2f8.pth
