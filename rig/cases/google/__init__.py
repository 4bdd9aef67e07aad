"""Conversion between scenarios and the evaluation resources of Google's food-ordering agent."""
