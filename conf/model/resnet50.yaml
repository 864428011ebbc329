label: resnet50
task: classification
library: timm
name: timm/resnet50.tv_in1k
