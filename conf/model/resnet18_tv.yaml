label: resnet18_tv
task: classification
library: timm
name: timm/resnet18.tv_in1k
