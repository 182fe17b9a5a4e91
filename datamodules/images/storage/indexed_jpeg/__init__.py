"""Decodes a crop of an ordinary JPEG without decoding the rest, by an index of its blocks.

A JPEG's scan is one stream of Huffman codes, in which each block's mean (DC) is coded as its
difference from the previous block's. One pass records, for each cell of about 16 pixels in each
row of blocks, the position in the stream and the means so far. A crop is then a small JPEG: the
header with a new size and, for each row, a run of copied bits whose first differences are coded
again. Its pixels are exactly those of a full decode.

An MCU is JPEG's "minimum coded unit": the blocks of all components that cover one spot.
"""
