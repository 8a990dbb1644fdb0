"""Search budgets and other thresholds of the polyhedral scheduler."""

#: The most nodes in the bodies of one nest, whose terms are visited recursively.
MAX_NODES = 120
#: The most terms in one nest. Each use of a reduction rebuilds it, so terms can multiply.
MAX_TERMS = 1500
#: The most statements in one nest, since dependence analysis visits every pair.
MAX_STATEMENTS = 16

#: The most legal schedules that are compared for one loop.
MAX_CANDIDATES = 12
#: The search budget for one nest, in units of about one solved system of constraints.
MAX_SEARCH_EFFORT = 4000
#: The search effort that is charged for vectorizing one statement.
VECTORIZATION_EFFORT = 30
#: The most iterations by which one statement may be delayed relative to another.
MAX_DELAY = 4

#: The most factors in a contraction, since every split into two operands is tried.
MAX_FACTORS = 6
#: The fewest columns for which a CPU product amortizes transposing its first operand.
MIN_TRANSPOSE_COLUMNS = 64
#: The factor by which a tile's largest intermediate array may exceed the element limit.
MAX_TILE_EXCESS = 4

#: The factor by which aligning an axis may increase its extent.
MAX_ALIGNMENT_GROWTH = 2
#: In axis alignment, the cost of a descending index, where one with two axes costs 1.
DESCENDING_INDEX_COST = 0.1
#: In axis alignment, the weight of a store's indices, where those of a load have 1.
STORE_INDEX_WEIGHT = 2
#: A contraction reads a whole array instead of a slice that has this fraction of it.
MIN_WIDENED_OPERAND_FRACTION = 0.97
