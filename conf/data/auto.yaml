# data.path or data.root if one is set; otherwise the hub's ungated sets, and the embedded sample for the rest.
source: auto
