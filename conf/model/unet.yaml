label: unet
task: segmentation
library: openmmlab
name: unet/unet-s5-d16_fcn_4xb4-160k_cityscapes-512x1024.py
url: https://download.openmmlab.com/mmsegmentation/v0.5/unet/fcn_unet_s5-d16_4x4_512x1024_160k_cityscapes/fcn_unet_s5-d16_4x4_512x1024_160k_cityscapes_20211210_145204-6860854e.pth
