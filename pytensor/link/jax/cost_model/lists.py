"""Thresholds for typed lists."""

#: A list that a loop may lengthen starts with slots for at most this many elements.
MAX_INITIAL_SLOT_ELEMENTS = 1 << 20
