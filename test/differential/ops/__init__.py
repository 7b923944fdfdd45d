"""Each op is a function that draws its operands and attributes, and adds its steps to a builder."""

from differential.ops import control, elementwise, indexing, movement, products, random, reductions

OPS = [
    op
    for family in (elementwise, movement, indexing, reductions, products, control, random)
    for op in family.OPS
]
