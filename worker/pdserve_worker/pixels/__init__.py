"""Turns the files of images into pixels, in processes that import no torch."""
