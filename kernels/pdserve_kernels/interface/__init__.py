"""The ops that models are written against, and the types that they take."""
