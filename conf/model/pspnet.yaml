label: pspnet
task: segmentation
library: openmmlab
name: pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py
url: https://download.openmmlab.com/mmsegmentation/v0.5/pspnet/pspnet_r50-d8_512x1024_40k_cityscapes/pspnet_r50-d8_512x1024_40k_cityscapes_20200605_003338-2966598c.pth
