"""Triton kernels.

A feature map is a (pixels, stride) matrix in NHWC order, whose stride is a multiple of 16. A
convolution's weights are a (rows, padded channels) matrix, in which tap (i, j) of the flipped
kernel and output o are row (i · kw + j) · padded outputs + o. Upper-case parameters are
compile-time constants. No kernel uses atomics, so the order of every sum is fixed.
"""
