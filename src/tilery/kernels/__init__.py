"""The library's operators that are written in the tile language.

`normalisation`, `group_norm` and `attention` are graph operators, which register themselves when they are imported;
read them in that order. The kernels of the last are `flash_attention` and `flash_decoding`, which share
`attention_tiles` with `attention_gradient` and `gpu_attention`. `sparse` holds the kernels of `tilery.scatter` and
`tilery.gnn`. It may import `tile` and the layers below that.
"""
