"""Checks a memory budget on a card: its values first, and then its speed."""
