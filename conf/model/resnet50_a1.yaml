label: resnet50_a1
task: classification
library: timm
name: timm/resnet50.a1_in1k
