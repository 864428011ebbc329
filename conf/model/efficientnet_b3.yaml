label: efficientnet_b3
task: classification
library: timm
name: timm/efficientnet_b3.ra2_in1k
