label: regnet3.2g
task: classification
library: timm
name: timm/regnetx_032.tv2_in1k
