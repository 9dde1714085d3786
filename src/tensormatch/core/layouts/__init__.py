"""Storage layouts: their notation, where they put each value, and views that read them."""
