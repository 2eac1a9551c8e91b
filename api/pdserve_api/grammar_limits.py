"""Holds the limits of llguidance's parser, so that routers refuse what workers could not follow."""

# An object with 512 optional properties takes about 2,050 items, and a union has those of all its members.
MAX_ITEMS_IN_ROW = 10_000
MAX_ITEMS_IN_MASK = 1_000_000
# For building the lexer. The slowest work that it pays for takes about 0.3 s.
INITIAL_LEXER_FUEL = 16_000_000
