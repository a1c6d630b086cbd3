"""Convolution by Winograd's F(2x2, 3x3): 16 products for each 2x2 tile of the result, in place of 36.

The 4x4 pixels under each of a few tiles are transformed into 16 *planes*, and each plane is multiplied by a matrix of
transformed weights. The transform turns an infinity into NaN, and lets a pixel's rounding error through a tap (a
position in the window) that is masked. So such taps, and a result that is not finite, are left to the direct way.

A larger or a strided window is split into *pieces* of two or three taps a side, whose products are added before they
are transformed back. A side of two taps needs only three planes, so a 5x5 window takes 49 products in place of 100.
"""
