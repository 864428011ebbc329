name: table1
title: The 8-bit formats
models: []
columns: {}
