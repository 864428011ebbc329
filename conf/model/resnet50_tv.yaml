label: resnet50_tv
task: classification
library: timm
name: timm/resnet50.tv_in1k
