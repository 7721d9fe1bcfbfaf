"""A 64-bit value of a tensor's dtype, shape and bits.

The elements' bytes are taken in row-major order, padded with zeros, and read as little-endian
64-bit words. Then, modulo 2**64,

    fingerprint = seed(dtype, shape) + sum(mix(word[i] + (i + 1) * GOLDEN))

`mix` is the finaliser of SplitMix64. It is one to one, so any change within one word always changes
the sum, and any other change does so but for a chance of 2**-64. A sum can be taken in any order,
so the value depends on neither the device nor the launch. It is not proof against an adversary.
"""
