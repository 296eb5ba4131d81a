# 1.1B parameters at a vocabulary of 32,768.
layers: 22
width: 2048
heads: 16
kv_heads: 4
mlp_width: 5632
seq_len: 2048
context: 4096
tie_embeddings: false
init: auto
