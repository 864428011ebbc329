label: resnet18_a1
task: classification
library: timm
name: timm/resnet18.a1_in1k
