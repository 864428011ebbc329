label: detr
task: detection
library: transformers
name: facebook/detr-resnet-50
