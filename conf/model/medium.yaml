# 360M parameters at a vocabulary of 50,257.
layers: 24
width: 1024
heads: 16
kv_heads: 16
mlp_width: 2816
seq_len: 2048
context: 4096
tie_embeddings: true
init: auto
