label: resnet18
task: classification
library: timm
name: timm/resnet18.tv_in1k
