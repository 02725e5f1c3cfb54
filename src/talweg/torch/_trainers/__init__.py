"""Recipes in other libraries' trainers. None of those libraries is imported here."""
