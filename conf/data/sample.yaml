# A few photos and sentences with no labels: agreement with FP32 only.
source: sample
