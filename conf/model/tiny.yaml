# 7M parameters at a vocabulary of 8,192: minutes on a laptop.
layers: 4  # transformer layers
width: 256  # hidden size
heads: 4  # attention heads
kv_heads: 4  # key-value heads
mlp_width: 680  # intermediate size of the feed-forward layers
seq_len: 256  # the value of seq_len=auto in pretraining
context: 2048  # the maximum input length of the exported model; at least seq_len
tie_embeddings: false  # whether the output layer shares the embedding weights
init: auto  # the initial weights; mimetic: attention copies the context; auto: mimetic for pretraining up to the size of tiny
