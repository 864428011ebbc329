label: vit
task: classification
library: timm
name: timm/vit_base_patch16_224.augreg2_in21k_ft_in1k
