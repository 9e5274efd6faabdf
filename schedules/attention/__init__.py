"""The attention rule: a running softmax over blocks of keys, with no score matrix in memory."""
