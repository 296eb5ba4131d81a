# 34M parameters at a vocabulary of 8,192.
layers: 8
width: 512
heads: 8
kv_heads: 8
mlp_width: 1408
seq_len: 512
context: 2048
tie_embeddings: false
init: auto
