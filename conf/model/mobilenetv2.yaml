label: mobilenetv2
task: classification
library: timm
name: timm/mobilenetv2_100.ra_in1k
