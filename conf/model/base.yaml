# GPT-2's size: 124M parameters at a vocabulary of 50,257.
layers: 12
width: 768
heads: 12
kv_heads: 12
mlp_width: 2048
seq_len: 1024
context: 2048
tie_embeddings: true
init: auto
