"""Figures, findings and the page that holds them."""
