"""Keeps a budget where sizes vary from call to call, or depend on data."""
